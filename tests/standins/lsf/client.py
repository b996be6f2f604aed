#!/usr/bin/python3 -IS
"""Every command is a link to this file, which calls the master. It imports little, to start fast."""

import _socket
import marshal
import os
import sys

command = os.path.basename(sys.argv[0])
if "LSF_ENVDIR" not in os.environ:
    sys.stderr.write("lsb_init: Failed in an LSF library call: Unable to open file lsf.conf\n")
    sys.exit(255)
script = sys.stdin.buffer.read() if command == "bsub" else b""
connection = _socket.socket(_socket.AF_UNIX)
connection.connect(os.environ["LSF_ENVDIR"] + "/socket")
connection.sendall(marshal.dumps((command, sys.argv[1:], script, os.getcwd(), dict(os.environ))))
connection.shutdown(_socket.SHUT_WR)
stdout, stderr, status = marshal.loads(b"".join(iter(lambda: connection.recv(1 << 20), b"")))
sys.stdout.write(stdout)
sys.stdout.flush()
sys.stderr.write(stderr)
sys.exit(status)
