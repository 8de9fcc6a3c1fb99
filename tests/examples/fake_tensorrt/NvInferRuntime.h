// Stands in for TensorRT on the fake GPU. Its "engine" is an ONNX file, which ONNX Runtime runs.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <string>

#include "cuda_runtime_api.h"

namespace nvinfer1 {

enum class DataType { kFLOAT, kUINT8 };

struct Dims {
  int32_t nbDims = -1;
  int64_t d[8] = {};
};

struct ILogger {
  enum class Severity { kERROR, kWARNING };
  virtual void log(Severity, const char*) noexcept = 0;
};

struct IExecutionContext {
  Ort::Session& session;
  std::map<std::string, void*> addresses;

  bool setTensorAddress(const char* name, void* address) { return (addresses[name] = address); }
  bool setInputTensorAddress(const char* name, const void* address) { return setTensorAddress(name, (void*)address); }

  bool enqueueV3(cudaStream_t stream) {
    const auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
    const size_t pixels = shape[0] * shape[1] * shape[2];
    void *image = addresses["image"], *probability = addresses["probability"];
    if (!stream || !fake_gpu_holds(image, pixels * 3) || !fake_gpu_holds(probability, pixels * 4)) return false;
    stream->queue.push_back([=] {
      const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
      const auto input = Ort::Value::CreateTensor(memory, (uint8_t*)image, pixels * 3, shape.data(), 4);
      auto output = Ort::Value::CreateTensor(memory, (float*)probability, pixels, shape.data(), 3);
      const char *input_name = "image", *output_name = "probability";
      session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, &output, 1);
    });
    return true;
  }
};

struct ICudaEngine {
  Ort::Session session;

  IExecutionContext* createExecutionContext() { return new IExecutionContext{session, {}}; }

  DataType getTensorDataType(const std::string& name) { return name == "image" ? DataType::kUINT8 : DataType::kFLOAT; }

  Dims getTensorShape(const std::string& name) {
    if (name != "image" && name != "probability") return {};
    const auto type = name == "image" ? session.GetInputTypeInfo(0) : session.GetOutputTypeInfo(0);
    const auto shape = type.GetTensorTypeAndShapeInfo().GetShape();
    Dims dims{static_cast<int32_t>(shape.size())};
    std::copy(shape.begin(), shape.end(), dims.d);
    return dims;
  }
};

struct IRuntime {
  ILogger& logger;
  Ort::Env environment{ORT_LOGGING_LEVEL_ERROR};

  ICudaEngine* deserializeCudaEngine(const void* plan, size_t size) {
    try {
      return new ICudaEngine{Ort::Session(environment, plan, size, Ort::SessionOptions())};
    } catch (const Ort::Exception& error) {
      logger.log(ILogger::Severity::kERROR, error.what());
      return nullptr;
    }
  }
};

inline IRuntime* createInferRuntime(ILogger& logger) {
  setenv("ORT_DISABLE_TELEMETRY", "1", 1);
  return new IRuntime{logger};
}

}  // namespace nvinfer1
