// Runs an engine through TensorRT's C++ API. This file is the caller: it owns the stream and the GPU memory.
#include "engine.h"
#include "program.h"

namespace {

void checked(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

std::shared_ptr<CUstream_st> new_stream() {
  cudaStream_t stream = nullptr;
  checked(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

template <typename Element>
std::shared_ptr<Element> gpu_memory(size_t count) {
  void* address = nullptr;
  checked(cudaMalloc(&address, count * sizeof(Element)));
  return {static_cast<Element*>(address), cudaFree};
}

class GpuModel {
 public:
  explicit GpuModel(const std::filesystem::path& path)
      : stream_(new_stream()),
        engine_(path),
        canvases_(gpu_memory<uint8_t>(contract().pixels() * 3)),
        probability_(gpu_memory<float>(contract().pixels())) {}

  const imlvit::Contract& contract() const { return engine_.contract(); }

  std::vector<float> run(const std::vector<uint8_t>& canvases) {
    std::vector<float> result(contract().pixels());
    const size_t result_bytes = result.size() * sizeof(float);
    cudaStream_t stream = stream_.get();
    checked(cudaMemcpyAsync(canvases_.get(), canvases.data(), canvases.size(), cudaMemcpyHostToDevice, stream));
    engine_.enqueue(canvases_.get(), probability_.get(), stream);
    checked(cudaMemcpyAsync(result.data(), probability_.get(), result_bytes, cudaMemcpyDeviceToHost, stream));
    checked(cudaStreamSynchronize(stream));
    return result;
  }

 private:
  std::shared_ptr<CUstream_st> stream_;
  imlvit::Engine engine_;
  std::shared_ptr<uint8_t> canvases_;
  std::shared_ptr<float> probability_;
};

}  // namespace

int main(int count, char** arguments) { return imlvit::program<GpuModel>(count, arguments, "MODEL.engine"); }
