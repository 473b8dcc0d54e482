import tomllib


def test_the_wheel_has_every_package_and_its_files(pytestconfig):
    """An editable install finds them whether they are listed or not."""
    root = pytestconfig.rootpath
    tool = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]
    shipped = set()
    for package in tool["packages"]:
        folder = root.joinpath(*package.split(".")[1:])
        for pattern in ("*.py", *tool["package-data"].get(package, ())):
            shipped |= {*folder.glob(pattern)}
    files = (path for top in tool["package-dir"].values() for path in (root / top).rglob("*.*"))
    assert {path for path in files if path.suffix != ".pyc"} == shipped
