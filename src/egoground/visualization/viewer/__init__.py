"""The interactive browser viewer behind `egoground view`."""
