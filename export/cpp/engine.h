// The engine that `imlvit-deploy build --output FILE` wrote, run on the caller's memory and stream.
#pragma once

#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>

#include "image.h"

namespace imlvit {

class Engine {
 public:
  // Loads FILE onto the current GPU, and reads FILE.json.
  explicit Engine(const std::filesystem::path& path) {
    const std::string json_path = path.string() + ".json";
    const auto facts = nlohmann::json::parse(read_file(json_path));
    const std::vector<char> plan = read_file(path);

    runtime_.reset(nvinfer1::createInferRuntime(logger()));
    if (!runtime_) throw std::runtime_error("TensorRT can't start; check the GPU and its driver with nvidia-smi");
    engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
    if (!engine_)
      throw std::runtime_error("can't load " + path.string() + ", which needs the GPU and TensorRT that built it: " +
                               facts.at("gpu").dump() + ", " + facts.at("versions").dump());
    context_.reset(engine_->createExecutionContext());
    if (!context_) throw std::runtime_error("TensorRT can't create an execution context");

    input_ = facts.at("input").at("name");
    output_ = facts.at("output").at("name");
    const int64_t batch = facts.at("input").at("shape").at(0), canvas = facts.at("input").at("shape").at(1);
    if (!has_tensor(input_, nvinfer1::DataType::kUINT8, {batch, canvas, canvas, 3}) ||
        !has_tensor(output_, nvinfer1::DataType::kFLOAT, {batch, canvas, canvas}))
      throw std::runtime_error(json_path + " describes another engine");
    const auto& longest_side = facts.at("longest_side");
    contract_ = {batch, canvas, facts.at("feed"), longest_side.is_null() ? 0 : longest_side.get<int64_t>(),
                 facts.at("standin")};
  }

  const Contract& contract() const { return contract_; }

  // Queues one run and returns without waiting. Both pointers are GPU memory, aligned as cudaMalloc aligns it:
  // `canvases` is (batch, canvas, canvas, 3) and `probability` is (batch, canvas, canvas).
  // Runs share their scratch memory, so use one Engine for each stream, from one thread at a time.
  void enqueue(const uint8_t* canvases, float* probability, cudaStream_t stream) {
    if (!context_->setInputTensorAddress(input_.c_str(), canvases) ||
        !context_->setTensorAddress(output_.c_str(), probability) || !context_->enqueueV3(stream))
      throw std::runtime_error("TensorRT can't run the engine");
  }

 private:
  // TensorRT keeps the first logger that it is given for the whole process.
  static nvinfer1::ILogger& logger() {
    static struct : nvinfer1::ILogger {
      void log(Severity severity, const char* message) noexcept override {
        if (severity <= Severity::kWARNING) std::cerr << "TensorRT: " << message << '\n';
      }
    } logger;
    return logger;
  }

  static std::vector<char> read_file(const std::filesystem::path& path) {
    std::vector<char> content(std::filesystem::file_size(path));
    if (!std::ifstream(path, std::ios::binary).read(content.data(), content.size()))
      throw std::runtime_error("can't read " + path.string());
    return content;
  }

  bool has_tensor(const std::string& name, nvinfer1::DataType type, const std::vector<int64_t>& shape) const {
    const nvinfer1::Dims dims = engine_->getTensorShape(name.c_str());  // nbDims is -1 for an unknown name.
    return dims.nbDims == static_cast<int32_t>(shape.size()) && std::equal(shape.begin(), shape.end(), dims.d) &&
           engine_->getTensorDataType(name.c_str()) == type;
  }

  // Each is destroyed before the one above it, as TensorRT requires.
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
  std::string input_, output_;
  Contract contract_{};
};

}  // namespace imlvit
