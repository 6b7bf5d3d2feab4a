"""Calls a function in a new process, in which PyTorch accepts fake CUDA tensors without a driver.

    python -m tests.gpu.no_driver MODULE:FUNCTION [ARGUMENT ...]

It prints the function's result as JSON. An argument is a Python literal, or else text.
"""

import ast
import ctypes
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

SOURCE = Path(__file__).with_suffix(".cpp")
ROOT = Path(__file__).parents[2]
IS_POSSIBLE = bool(shutil.which("g++") and find_spec("triton"))


def call(function, *arguments):
    """The result of `function`, which is named as `module:function`."""
    command = [sys.executable, "-m", "tests.gpu.no_driver", function, *map(repr, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-6000:])
    return json.loads(done.stdout)


def _library():
    """Built once for each version of PyTorch and of the source."""
    torch_folder = Path(find_spec("torch").origin).parent
    digest = hashlib.sha256(f"{torch_folder} {version('torch')} {SOURCE.read_text()}".encode()).hexdigest()
    library = ROOT / ".pytest_cache" / f"no_driver-{digest[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            built, libraries = Path(folder, library.name), torch_folder / "lib"
            compiling = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder / 'include'}"]
            linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *compiling, SOURCE, *linking, "-o", built], check=True)
            built.rename(library)
    return library


def _literal(text):
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def main(function, *arguments):
    # Inductor's worker processes would look for a real GPU.
    os.environ |= {"TRITON_INTERPRET": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    library = ctypes.CDLL(_library())
    import_module("torch")
    library.replace_device_guard()
    with redirect_stdout(sys.stderr):
        result = resolve_name(function)(*map(_literal, arguments))
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
