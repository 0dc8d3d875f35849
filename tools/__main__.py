from inferd.tools.cli import main

main(prog_name="inferd")
