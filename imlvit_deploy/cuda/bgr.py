"""Swapping blue and red in GPU memory. The driver compiles this for any GPU, so it needs no toolkit."""

import ctypes
from contextlib import ExitStack

from imlvit_deploy.cuda.driver import Cuda

THREADS = 256
PTX = b"""
.version 7.0
.target sm_52
.address_size 64
.visible .entry swap(.param .u64 pixels, .param .u32 count)
{
    .reg .pred %past;
    .reg .b16 %first, %last;
    .reg .b32 %count, %block, %size, %thread, %pixel;
    .reg .b64 %start, %address;
    ld.param.u64 %start, [pixels];
    ld.param.u32 %count, [count];
    mov.u32 %block, %ctaid.x;
    mov.u32 %size, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %pixel, %block, %size, %thread;
    setp.ge.u32 %past, %pixel, %count;
    @%past ret;
    cvta.to.global.u64 %start, %start;
    mad.wide.u32 %address, %pixel, 3, %start;
    ld.global.u8 %first, [%address];
    ld.global.u8 %last, [%address+2];
    st.global.u8 [%address], %last;
    st.global.u8 [%address+2], %first;
    ret;
}
\0"""


class ChannelSwap:
    def __init__(self, cuda: Cuda, resources: ExitStack) -> None:
        self.cuda = cuda
        module = cuda.own(resources, "cuModuleLoadData", "cuModuleUnload", PTX)
        self.kernel = cuda.call("cuModuleGetFunction", module, b"swap")

    def __call__(self, pixels: int, count: int, stream: int) -> None:
        blocks = (-(-count // THREADS), 1, 1)
        self.cuda.launch(self.kernel, blocks, THREADS, 0, stream, [(pixels, ctypes.c_void_p), (count, ctypes.c_uint32)])
