"""A slow link, for kernels that have no netem: each packet that enters one TUN device leaves the other later.

delay.py ENTRANCE EXIT MILLISECONDS
"""

import collections
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF = 0x400454CA
IFF_TUN = 0x0001
IFF_NO_PI = 0x1000


def create(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return device


entrance = create(sys.argv[1])
way_out = create(sys.argv[2])
delay = int(sys.argv[3]) / 1000
under_way = collections.deque()
print("ready", flush=True)
while True:
    wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
    if select.select([entrance], [], [], wait)[0]:
        under_way.append((time.monotonic() + delay, os.read(entrance, 65536)))
    while under_way and under_way[0][0] <= time.monotonic():
        os.write(way_out, under_way.popleft()[1])
