"""What PyInstaller cannot find by following imports: plugins and extras, which load by name."""

from importlib import metadata

from PyInstaller.utils.hooks import collect_data_files, collect_entry_point, collect_submodules

_EXTRAS = "cupy matplotlib.figure mpi4py.MPI numba onnx openpyxl pandas safetensors.numpy sklearn"
_PACKAGES = {point.module.partition(".")[0] for point in metadata.entry_points(group="tapeloom")}

datas, hiddenimports = collect_entry_point("tapeloom")
hiddenimports += _EXTRAS.split()
for _package in sorted(_PACKAGES):
    hiddenimports += collect_submodules(_package)
    datas += collect_data_files(_package)

# The cache of compiled kernels goes by their source.
module_collection_mode = {"tapeloom_plugins.backends.numba": "py"}
