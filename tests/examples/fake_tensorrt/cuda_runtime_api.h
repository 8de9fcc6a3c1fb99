// Stands in for a GPU. Work on a stream happens only when that stream is waited for, so a missed wait shows.
#pragma once

#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <vector>

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
constexpr unsigned cudaStreamNonBlocking = 1;

struct CUstream_st {
  std::vector<std::function<void()>> queue;
};
using cudaStream_t = CUstream_st*;

inline std::map<const void*, size_t> fake_allocations;

inline bool fake_gpu_holds(const void* address, size_t bytes) {
  return fake_allocations.count(address) && fake_allocations[address] >= bytes;
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

inline cudaError_t cudaMalloc(void** address, size_t bytes) {
  *address = std::memset(std::malloc(bytes), 0xff, bytes);
  fake_allocations[*address] = bytes;
  return cudaSuccess;
}

inline cudaError_t cudaFree(void* address) {
  fake_allocations.erase(address);
  std::free(address);
  return cudaSuccess;
}

inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

inline cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (!stream || !fake_gpu_holds(kind == cudaMemcpyHostToDevice ? to : from, bytes)) return cudaErrorInvalidValue;
  stream->queue.push_back([=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  for (const auto& work : stream->queue) work();
  stream->queue.clear();
  return cudaSuccess;
}
