from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="mstorch",
    version="0.2.0",
    description="MindSpore's per-operator parallelism for PyTorch",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["mstorch", "mstorch.*"]),
    package_data={"mstorch": ["py.typed"]},
    install_requires=["torch>=2.11,<3", "numpy>=1.24"],
    extras_require={
        "dev": [
            "pytest>=8",
            "pytest-timeout",
            "pytest-xdist",
            "ruff==0.17.8",
            "mypy==2.5.0",
            "import-linter",
            "expecttest",
            "radon",
            "accelerate==1.16.0",
            "peft==0.22.0",
            "pillow",
            "safetensors",
            "scipy",
            "tensorboard",
            "transformers==5.27.1",
            "triton; sys_platform == 'linux'",
        ],
        "docs": ["pdoc>=16", "transformers>=5.27,<6", "accelerate>=1.16,<2"],
        "hf": ["transformers>=5.27,<6", "accelerate>=1.16,<2", "peft>=0.22"],
        "search": ["scipy>=1.9"],
        "summary": ["tensorboard"],
        "vision": ["pillow"],
        "bench": ["matplotlib"],
    },
    entry_points={"console_scripts": ["mstorch = mstorch._cli:main"]},
    classifiers=["Programming Language :: Python :: 3", "Typing :: Typed"],
)
