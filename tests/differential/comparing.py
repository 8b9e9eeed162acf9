"""Comparing what a disturbed run left with what the undisturbed one did."""

import zipfile


def results_in(folder, script):
    """Return what each downloaded file holds, in a form that is equal if the results are."""
    files = {
        path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()
    }
    return {
        name: _contents(path, repeats_lines=name == script.repeats_lines)
        for name, path in files.items()
        if not name.startswith(".") and name.partition("/")[0] not in script.not_compared
    }


def differences(expected, found):
    problems = [f"{name} is missing" for name in expected.keys() - found.keys()]
    problems += [f"{name} should not be there" for name in found.keys() - expected.keys()]
    shared = expected.keys() & found.keys()
    problems += [f"{name} differs" for name in shared if expected[name] != found[name]]
    return sorted(problems)


def _contents(path, repeats_lines):
    if repeats_lines:
        return list(dict.fromkeys(path.read_bytes().splitlines()))
    if path.suffix == ".pt" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:  # The tensors' bytes, without PyTorch's own marks.
            return {name: archive.read(name) for name in archive.namelist() if "/data/" in name}
    return path.read_bytes()
