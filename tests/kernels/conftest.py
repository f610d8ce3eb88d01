import pytest

from scene4d.kernels.dispatch import HAS_TRITON, INTERPRETED


@pytest.fixture
def large_scene_path(monkeypatch):
    """Make Triton cull and radix-sort every scene, as it does large ones."""
    if HAS_TRITON:
        monkeypatch.setattr("scene4d.kernels.counting_sort.MAX_GAUSSIANS", 0)


@pytest.fixture(params=["counting sort", "radix sort"])
def each_binning_path(request):
    if request.param == "radix sort":
        request.getfixturevalue("large_scene_path")


@pytest.fixture(autouse=True)
def patch_language_once_per_launch(monkeypatch):
    """Triton's interpreter patches `tl` again at every call of a device function, which takes most of its time."""
    if not (HAS_TRITON and INTERPRETED):
        return
    from triton.runtime import interpreter

    patched_modules = set()
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__

    def patch_new_module(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_unpatched(*arguments, **options):
        patched_modules.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_new_module)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_unpatched)
