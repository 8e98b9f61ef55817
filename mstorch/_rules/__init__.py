"""The sharding rules, one file for each family of operators. Importing them registers them."""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__):
    import_module(f".{_family.name}", __name__)
