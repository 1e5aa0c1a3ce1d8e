"""Runs the module that the first argument names, under gevent's patches."""

import runpy
import sys

from gevent import monkey

monkey.patch_all()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
