"""A Zynq board in a process of its own, under ./board: the Verilated engine, with memory behind a CPU cache.

The file that the driver maps is the cache. Only a flush or an invalidate carries bytes between it and the memory.

Usage: board.py SIMULATOR [FAULT]
"""

import ctypes
import mmap
import socket
import sys
import time
from pathlib import Path

import numpy as np

SIZE = 8 << 20
WRITABLE, READABLE = range(7, 17), (*range(6), *range(24, 32))
IRQ_ENABLE, ACKNOWLEDGED, ABORTED, SUBMITTED, DONE = 13, 14, 15, 16, 31
simulator, fault = ctypes.CDLL(sys.argv[1]), "".join(sys.argv[2:])
simulator.board_open.restype, simulator.board_read.restype = ctypes.c_void_p, ctypes.c_uint32
shared, error = (ctypes.c_uint64 * 3)(), ctypes.create_string_buffer(512)
engine = ctypes.c_void_p(simulator.board_open(None, None, ctypes.c_size_t(0), shared, error))
memory = np.frombuffer((ctypes.c_uint8 * SIZE).from_address(shared[0]), np.uint8)


def file(name, content):
    path = Path("board", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def mapped(name, size, dtype):
    with file(name, bytes(size)).open("r+b") as opened:
        return np.frombuffer(mmap.mmap(opened.fileno(), size), dtype)


def show_registers():
    for word in READABLE:
        registers[word] = simulator.board_read(engine, word) + (fault == "other-id" and word == 0)


class Kernel:
    """As uio_pdrv_genirq: the interrupt starts enabled, and each one that comes disables it until a write of 1."""

    unmasked, pending, spoken_for = True, False, None

    def write(self, name, text):
        if name == "uio":
            self.unmasked = text == "1"
            if fault == "left-over" and self.unmasked and self.spoken_for != registers[SUBMITTED]:
                # The line is a level, and is still high from the job before.
                self.unmasked, self.pending, self.spoken_for = False, True, int(registers[SUBMITTED])
            return fault != "no-irq-in-overlay"
        offset, low = divmod(int(text, 16), 1 << 32)
        part, direction = slice(offset, offset + (low & ~15)), low >> 2 & 3
        assert low & 1 and part.stop <= SIZE and direction == (1 if name == "sync_for_device" else 2)
        print(name, low & ~15, file=log, flush=True)
        source, target = (cache, memory) if name == "sync_for_device" else (memory, cache)
        if fault != f"no-{name}" and not (fault == "no-later-flush" and target is memory and registers[DONE] > 3):
            target[part] = source[part]
        return True

    def read(self, name, text):
        was, self.pending = self.pending, False
        return was

    def poll(self, name, milliseconds):
        if self.pending:
            return True
        if fault != "dead" and not (fault == "slow" and registers[ABORTED] != registers[SUBMITTED]):
            for word in WRITABLE:
                simulator.board_write(engine, word, ctypes.c_uint32(registers[word]))
            assert not simulator.board_wait(engine, ctypes.c_uint64(5000), error), error.value
            show_registers()
            raised = registers[IRQ_ENABLE] and registers[DONE] != registers[ACKNOWLEDGED]
            if raised and self.unmasked and fault != "no-interrupt":
                self.unmasked, self.pending = False, True
        if not self.pending:
            time.sleep(int(milliseconds) / 1000)
        return self.pending


file("sys/class/uio/uio0/name", b"axi-pmon\n")
file("sys/class/uio/uio4/name", b"edgeproof-engine\n")
attributes = {"phys_addr": f"{shared[1]:#018x}\n", "size": f"{SIZE}\n", "sync_for_cpu": "", "sync_for_device": ""}
for key, value in attributes.items():
    file(f"sys/class/u-dma-buf/edgeproof-memory/{key}", value.encode())
registers, cache = mapped("dev/uio4", 4096, np.uint32), mapped("dev/edgeproof-memory", SIZE, np.uint8)
show_registers()
kernel = Kernel()
with socket.create_server("board/socket", family=socket.AF_UNIX) as server, open("board/log", "w") as log:
    print("ready", flush=True)
    while True:
        with server.accept()[0] as connection:
            call, *arguments = connection.recv(128).decode().split()
            connection.send(bytes([getattr(kernel, call)(*arguments)]))
