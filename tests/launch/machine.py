"""machine.py FORBIDDEN ARGUMENTS...: runs Python where the kernel refuses, as in a container."""

import ctypes
import errno
import os
import struct
import sys

NUMBERS = {  # on x86_64, and on aarch64
    "unshare": (272, 97),
    "landlock": (444, 444),
    "seccomp": (317, 277),
}
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER, DROP_CAPABILITY, SYS_ADMIN = 38, 22, 2, 24, 21

forbidden, prctl = sys.argv[1].split(), ctypes.CDLL(None).prctl
if "mount" in forbidden:  # so that root too needs a user namespace
    prctl(DROP_CAPABILITY, SYS_ADMIN, 0, 0, 0)
steps = [(0x20, 0, 0, 0)]
for name in NUMBERS.keys() & forbidden:
    number = NUMBERS[name][os.uname().machine == "aarch64"]
    steps += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM)]
steps.append((0x06, 0, 0, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0)
assert prctl(SET_SECCOMP, FILTER, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
