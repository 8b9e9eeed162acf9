"""uv installs a workload's `requirements` into a virtual environment that the node keeps."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from burstlane.model.errors import BurstlaneError
from burstlane.storage.software.requirements import Requirements
from burstlane.supervisor.preparation.caches import built_once, digest_of
from burstlane.supervisor.toolkit import Toolkit

# Runs a script where the job runs, with these variables added, and returns its exit code.
RunScript = Callable[[str, dict[str, str]], int]

_NO_PYTHON = 127
# uv reads none of pip's settings, and a site's private index is usually named in those.
_PIP_TO_UV = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "constraint": "UV_CONSTRAINT",
    "proxy": "ALL_PROXY",
    "cert": "SSL_CERT_FILE",
}
_SYSTEM_CERTIFICATES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


class Installer:
    """Builds the virtual environment for a workload's `requirements`, or finds it cached."""

    def __init__(
        self,
        wanted: Requirements,
        inherits: bool,
        scratch: Path,
        toolkit: Toolkit,
        env: Mapping[str, str],
        run: RunScript,
    ) -> None:
        """With `inherits`, the packages that the job's Python already has stay importable.

        `scratch` is a folder of the attempt's own that the job's commands can see.
        """
        self._wanted, self._inherits = wanted, inherits
        self._scratch, self._toolkit, self._env, self._run = scratch, toolkit, env, run

    def install(self, cache: Path) -> Path:
        """Return the environment's folder, after building it if the node has none like it."""
        self._scratch.mkdir(exist_ok=True)
        if not self._wanted.by_name_only:
            # It holds the job's own code. uv's cache still spares it the downloads.
            self._build(self._scratch / "venv", cache)
            return self._scratch / "venv"
        folder = cache / "requirements" / self._digest()
        return built_once(folder, lambda prefix: self._build(prefix, cache), _installed_in)

    def download(self, cache: Path, version: str | None) -> None:
        """Put the wheels that the requirements name in uv's cache, and run none of their code.

        This is for a job whose image has yet to come. That may have what they depend on, so only
        the named ones are taken, for the Python of `version` or else for this machine's.
        """
        wanted = self._wanted
        if wanted.by_name_only and not wanted.lock_file and self._python:
            options = ["--no-deps", "--no-build", "--target", str(self._scratch / "wheels")]
            options += ["--python-version", version] if version else []
            script = self._install_script(self._python["executable"], *options)
            self._run(script, self._variables(cache))

    def _digest(self) -> str:
        """Return a digest of everything that decides what gets installed."""
        wanted = self._wanted
        expanded = re.findall(r"\$\{(\w+)\}", " ".join([*wanted.lines, *wanted.texts.values()]))
        variables = {
            name: value
            for name, value in self._env.items()
            if name.startswith(("PIP_", "UV_")) or name in expanded
        }
        if self._inherits:
            packages = sorted(map(json.dumps, self._python.get("packages", ())))
            python: object = self._python | {"packages": packages}
        else:
            # Looking at the file is much quicker than starting it.
            path = self._env.get("PATH")
            found = shutil.which("python", path=path), shutil.which("python3", path=path)
            python = [
                (os.path.realpath(program), Path(program).stat().st_mtime)
                for program in found
                if program
            ]
        inputs = [wanted.lines, wanted.files, wanted.texts, wanted.python]
        return digest_of([*inputs, variables, python])

    @cached_property
    def _python(self) -> dict[str, Any]:
        """Describe the Python that the job would have without `requirements`, if it has one."""
        answer = self._scratch / "python.json"
        words = [str(self._toolkit.describe_python), str(answer), *["--packages"] * self._inherits]
        code = self._run(
            "for name in python python3; do "
            "$name -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null && "
            f"exec $name {shlex.join(words)}; done; exit {_NO_PYTHON}",
            {},
        )
        if code == _NO_PYTHON:
            return {}
        if code:
            raise BurstlaneError(f"Python could not be started for `requirements` (code {code})")
        described: dict[str, Any] = json.loads(answer.read_text())
        answer.unlink()  # An index's URL may hold a password.
        return described

    def _build(self, prefix: Path, cache: Path) -> None:
        """Make a virtual environment at `prefix`, and install the requirements in it."""
        from packaging.specifiers import SpecifierSet

        from burstlane.supervisor.preparation.inherited_packages import inheriting, site_packages

        python, allowed = self._python, self._wanted.python
        fits = python and SpecifierSet(allowed or "").contains(python["version"], prereleases=True)
        variables = self._variables(cache)
        request = python["executable"] if fits else allowed or "3"
        venv = ["venv", "--quiet", "--no-project", "--python", request, str(prefix)]
        if self._run(self._uv(*venv), variables):
            if fits:
                raise BurstlaneError(f"no environment could be made of {request}. Its log says why")
            raise BurstlaneError(
                f"`requirements` needs Python {allowed or '3.8 or later'}, which is not here and "
                "could not be fetched. Use an `image` that has it"
            )
        inherited = fits and self._inherits
        with inheriting(prefix, python["site"], python["packages"]) if inherited else nullcontext():
            has_packages = self._wanted.lines or self._wanted.files
            script = self._install_script(str(prefix / "bin/python")) if has_packages else None
            if script and self._run(script, variables):
                raise BurstlaneError("`requirements` could not be installed. Its log says why")
        # For a command that sets its own PYTHONPATH.
        (site_packages(prefix) / "zzz_burstlane.pth").write_text(f"{self._toolkit.library}\n")

    def _install_script(self, python: str, *options: str) -> str:
        """Return the shell command with which uv installs the requirements."""
        wanted, pip, steps = self._wanted, self._python.get("pip", {}), []
        words = ["pip", "install", "--python", python, *options]
        for name in wanted.files:
            words += ["--requirements", f"./{name}"]
        if wanted.lock_file:
            locked = str(self._scratch / "locked.txt")
            project = f"--project=./{Path(wanted.lock_file).parent}"
            export = ["export", "--quiet", "--frozen", "--no-hashes", "--no-emit-local", project]
            steps.append(self._uv(*export, "--python", python, "--output-file", locked))
            words += ["--constraints", locked]
        for host in wanted.options.get("--trusted-host", ()):
            words += ["--allow-insecure-host", host]
        if "--pre" in wanted.options or _is_on(pip.get("pre")):
            words.append("--prerelease=allow")
        if _is_on(pip.get("no-index")):
            words.append("--no-index")
        if "--require-hashes" in wanted.options:
            words.append("--require-hashes")
        install = self._uv(*words)
        if wanted.lines:
            # From standard input, the paths in them are taken from the working folder.
            listed = self._scratch / "listed.txt"
            listed.write_text("".join(f"{line}\n" for line in wanted.lines))
            install += f" --requirements - < {shlex.quote(str(listed))}"
        return " && ".join([*steps, install])

    def _variables(self, cache: Path) -> dict[str, str]:
        """Return uv's settings, less those that the job has set itself."""
        settings = {
            "UV_CACHE_DIR": str(cache / "uv"),
            "UV_PYTHON_INSTALL_DIR": str(cache / "pythons"),
            "UV_NO_PROGRESS": "1",
        }
        if not any(name.endswith(".toml") for name in self._wanted.files):
            # As pip does. PyTorch's index also has old versions of common packages.
            settings["UV_INDEX_STRATEGY"] = "unsafe-best-match"
        # uv trusts only the roots that it brings, and a site's index may have its own.
        roots = [path for path in _SYSTEM_CERTIFICATES if Path(path).exists()]
        if roots and not self._toolkit.for_a_container:
            settings["SSL_CERT_FILE"] = roots[0]
        for option, value in self._python.get("pip", {}).items():
            # As with pip, an index that the requirements name goes before the site's.
            overridden = option == "index-url" and "--index-url" in self._wanted.options
            if option in _PIP_TO_UV and not overridden:
                separator = "," if option == "find-links" else " "
                settings[_PIP_TO_UV[option]] = separator.join(value.split())
        return {name: value for name, value in settings.items() if name not in self._env}

    def _uv(self, *words: str) -> str:
        return shlex.join([*self._toolkit.command("uv"), *words])


def _is_on(setting: str | None) -> bool:
    return (setting or "").lower() in ("1", "true", "yes", "on")


def _installed_in(prefix: Path) -> str:
    """Return what the environment holds, which changes if a job installs more into it."""
    return "\n".join(sorted(path.name for path in prefix.glob("lib/*/site-packages/*.dist-info")))
