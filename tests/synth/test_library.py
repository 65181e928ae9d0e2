import io
import zipfile

import numpy as np
import pytest
from PIL import Image

from egoground import InputError
from egoground.synth import library
from egoground.synth.library import open_library

CATALOG = """\
license=Public domain\r
name#1=Caf\\u00e9 sign\r
model#1=/models/sign/sign.obj\r
width#1=50\r
depth#1=20\r
height#1=100\r
creator#1=Ada\r
"""
# In the file's y-up frame: a red front, a textured top, and a glass back.
OBJ = """\
mtllib sign.mtl
v 0 0 1\nv 1 0 1\nv 1 1 1\nv 0 1 1\nv 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0
vt 0 0\nvt 1 0\nvt 1 1\nvt 0 1
usemtl front\nf 1 2 3 4
usemtl top\nf 4/1 3/2 7/3 8/4
usemtl glass\nf 5 6 7 8
"""
MTL = """\
newmtl front\nKd 1 0 0
newmtl top\nKd 0 0 1\nmap_Kd {texture}
newmtl glass\nKd 1 1 1\nd 0.2
"""


def encode_green_image(image_format="PNG"):
    buffer = io.BytesIO()
    Image.new("RGB", (4, 4), (0, 255, 0)).save(buffer, image_format)
    return buffer.getvalue()


def make_sign_model(
    directory, catalog=CATALOG, obj_text=OBJ, texture_path="top.png", image_format="PNG"
):
    with zipfile.ZipFile(directory / "Shop.sh3f", "w") as archive:
        archive.writestr("PluginFurnitureCatalog.properties", catalog)
        archive.writestr("models/sign/sign.obj", obj_text)
        archive.writestr("models/sign/sign.mtl", MTL.format(texture=texture_path))
        archive.writestr("models/sign/top.png", encode_green_image(image_format))
    return open_library(directory)["Shop/sign"]


def load_surfaces(model):
    return {surface.name: surface for surface in model.load_mesh().surfaces}


def test_open_library_reads_name_credits_and_metric_size(tmp_path):
    model = make_sign_model(tmp_path)
    assert (model.name, model.creator, model.license) == ("Café sign", "Ada", "Public domain")
    np.testing.assert_allclose(model.load_mesh().bounds, [[-0.25, -0.1, 0], [0.25, 0.1, 1]])


def test_load_mesh_converts_to_z_up_keeps_materials_and_drops_glass(tmp_path):
    surfaces_by_name = load_surfaces(make_sign_model(tmp_path))
    assert surfaces_by_name.keys() == {"front", "top"}
    np.testing.assert_allclose(surfaces_by_name["front"].triangles[..., 1], -0.1)
    np.testing.assert_allclose(surfaces_by_name["top"].triangles[..., 2], 1)
    assert surfaces_by_name["front"].texture.tolist() == [[[255, 0, 0]]]
    assert surfaces_by_name["top"].texture.tolist() == [[[0, 255, 0]] * 4] * 4


def test_load_mesh_applies_catalog_rotation_before_resizing(tmp_path):
    z_to_x_entry = "modelRotation#1=0 0 1 0 1 0 -1 0 0\n"
    front_surface = load_surfaces(make_sign_model(tmp_path, CATALOG + z_to_x_entry))["front"]
    np.testing.assert_allclose(front_surface.triangles[..., 0], 0.25)


def test_load_mesh_ignores_texture_outside_archive(tmp_path):
    (tmp_path / "outside.png").write_bytes(encode_green_image())
    top_surface = load_surfaces(make_sign_model(tmp_path, texture_path=tmp_path / "outside.png"))[
        "top"
    ]
    assert top_surface.texture.tolist() == [[[0, 0, 255]]]


def test_load_mesh_ignores_unsupported_texture_format(tmp_path):
    assert load_surfaces(make_sign_model(tmp_path, image_format="EPS"))["top"].texture.tolist() == [
        [[0, 0, 255]]
    ]


def test_open_library_without_archives_reports_install_command(tmp_path):
    with pytest.raises(InputError, match="apt install sweethome3d-furniture"):
        open_library(tmp_path / "absent")


def test_open_library_error_names_corrupt_archive(tmp_path):
    (tmp_path / "Shop.sh3f").write_text("not a zip")
    with pytest.raises(InputError, match=r"Shop\.sh3f is not a Sweet Home 3D"):
        open_library(tmp_path)


@pytest.mark.parametrize("obj_text", ["", "v 0 0 0\nf 1 2 9\n"])
def test_load_mesh_error_names_corrupt_model(tmp_path, obj_text):
    with pytest.raises(InputError, match=r"sign\.obj cannot be read"):
        make_sign_model(tmp_path, obj_text=obj_text).load_mesh()


def test_load_mesh_rejects_oversized_model(tmp_path, monkeypatch):
    model = make_sign_model(tmp_path)
    monkeypatch.setattr(library, "MAX_MODEL_BYTES", 100)
    with pytest.raises(InputError, match="over 100 bytes"):
        model.load_mesh()
