import pkgutil

import benchmarks
from inferd.tools.bench.command import command_for

modules = pkgutil.iter_modules(benchmarks.__path__)
command_for("benchmarks", [each.name for each in modules if not each.name.startswith("_")])()
