"""The modules of ProxyTransformation: the paper's form, and in `official.py` the released form."""
