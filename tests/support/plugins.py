"""Writes plugins."""

import textwrap

ANSWER_WITH_NAME = """
def sync_process(self, request):
    return Response(request.encode(self.declaration.name))
"""


def algorithm(name, version=1, api="1.0", body=ANSWER_WITH_NAME):
    """The source of an algorithm plugin."""
    return (
        "from inferd.sdk.plugin import *\n"
        f"@plugin_interface_impl(name={name!r}, version={version!r}, api={api!r})\n"
        f"class Algorithm(Plugin):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    )


def install(site, module, text, *entry_points):
    """Lay a module out in a folder as pip would. It counts once the folder is on `sys.path`."""
    record = site / f"{module}-1.dist-info"
    record.mkdir(parents=True)
    (site / f"{module}.py").write_text(text)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    lines = ["[inferd.plugins]", *(f"{name} = {module}" for name in entry_points)]
    (record / "entry_points.txt").write_text("\n".join(lines))
    return site
