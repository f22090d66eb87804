"""Builds csrc/ into kvstore._native. Everything else is in pyproject.toml."""

from setuptools import setup

setup(cffi_modules=["csrc/build.py:ffi"], options={"bdist_wheel": {"py_limited_api": "cp311"}})
