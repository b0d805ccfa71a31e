from support import run_python


def test_the_commands_of_the_gpu_check_import_without_msgspec_and_ijson():
    program = "import sys; sys.modules.update(msgspec=None, ijson=None); import oversquash_ext.cli"
    assert run_python("-c", program).returncode == 0
