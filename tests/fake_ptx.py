"""Just enough of a PTX machine to run the channel swap's own text, with all threads in step as NumPy arrays."""

import re

import numpy as np


def parameters(ptx):
    """The name and width in bits of each of a kernel's parameters."""
    declared = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
    return [(text.split()[-1], int(re.search(r"\.[usb](\d+)", text)[1])) for text in declared.split(",")]


def run(ptx, values, blocks, threads, memory):
    """`memory(addresses)` gives the bytes from the lowest address to the highest."""
    given = dict(zip((name for name, _ in parameters(ptx)), values, strict=True))
    block, thread = np.divmod(np.arange(blocks * threads), threads)
    registers = {"%ctaid.x": block, "%tid.x": thread, "%ntid.x": np.full_like(block, threads)}

    def read(operand):
        return registers[operand] if operand.startswith("%") else int(operand)

    def cells(operand):
        base, _, offset = operand.strip("[]").partition("+")
        addresses = read(base) + int(offset or 0)
        return memory(addresses), addresses - addresses.min()

    for statement in ptx[ptx.index("{") + 1 : ptx.index("}")].split(";")[:-1]:
        match statement.replace(",", " ").split():
            case [".reg", *_] | ["ret"]:
                pass
            case [guard, "ret"]:
                running = ~registers[guard.removeprefix("@")]
                registers = {name: value[running] for name, value in registers.items()}
            case ["ld.param.u64" | "ld.param.u32", target, name]:
                registers[target] = np.full_like(registers["%tid.x"], given[name.strip("[]")])
            case ["mov.u32" | "cvta.to.global.u64", target, source]:
                registers[target] = read(source)
            case ["mad.lo.u32" | "mad.wide.u32", target, a, b, c]:
                registers[target] = read(a) * read(b) + read(c)
            case ["setp.ge.u32", target, a, b]:
                registers[target] = read(a) >= read(b)
            case ["ld.global.u8", target, address]:
                view, index = cells(address)
                registers[target] = view[index]
            case ["st.global.u8", address, source]:
                view, index = cells(address)
                view[index] = read(source)
            case _:
                raise NotImplementedError(statement)
