"""Ships the top-level `configs/` and `cuda/` inside the package.

Installed under its own name, `cuda` would shadow NVIDIA's namespace package.
"""

from setuptools import find_namespace_packages, setup

BUNDLED = {
    "rwkv_rlhf.configs": "configs",
    "rwkv_rlhf.configs.demo": "configs/demo",
    "rwkv_rlhf.cuda": "cuda",
}

setup(
    packages=[*find_namespace_packages(include=["rwkv_rlhf", "rwkv_rlhf.*"]), *BUNDLED],
    package_dir=BUNDLED,
    package_data={
        "": ["py.typed", "*.cpp", "*.h", "*.cu", "*.cuh", "*.yaml", "*.jsonl", "*.md", "page.*"]
    },
)
