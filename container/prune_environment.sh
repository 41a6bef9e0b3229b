#!/usr/bin/env bash
# Remove the files of a conda-forge Python environment that no run reads. usage: prune_environment.sh PREFIX
set -euo pipefail
cd "${1:?}"

find . -name '*.a' -delete
find . -type d -name __pycache__ -prune -exec rm -r {} +
rm -rf include bin/*-ld share/{doc,info,man,terminfo} lib/{libtcl,libtk,tcl,tk}*
strip --strip-unneeded "$(realpath bin/python)"

cd "$(bin/python -Bc 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
rm -rf idlelib test tkinter turtledemo
find lib-dynload -name '*.so' -exec strip --strip-unneeded {} +

cd site-packages
find . -type d -name tests -prune -exec rm -r {} +
rm -r nilearn/datasets/data/fsaverage5 nipype/testing/data sqlalchemy/testing
rm -r sqlalchemy/dialects/{mssql,mysql,oracle,postgresql}
# nipype's interfaces to programs that the image does not contain.
rm -r nipype/interfaces/{afni,camino,freesurfer,minc,mrtrix,mrtrix3,semtools,slicer}
# Only these: they have the most symbols, and strip can corrupt the libraries that other wheels have patched.
find llvmlite numba sqlalchemy yaml -name '*.so' -exec strip --strip-unneeded {} +
