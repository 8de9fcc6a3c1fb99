// Runs model.onnx on the CPU through ONNX Runtime's C++ API.
#include <onnxruntime_cxx_api.h>

#include <cstdlib>

#include "program.h"

namespace {

class OnnxModel {
 public:
  // `path` is model.onnx, or the bundle that holds it.
  explicit OnnxModel(const std::filesystem::path& path) {
    environment_.DisableTelemetryEvents();
    const std::filesystem::path file = std::filesystem::is_directory(path) ? path / "model.onnx" : path;
    session_ = Ort::Session(environment_, file.c_str(), Ort::SessionOptions());
    shape_ = session_.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
    if (shape_.size() != 4 || shape_[1] != shape_[2] || note("feed").empty())
      throw std::runtime_error(file.string() + " is not the model.onnx of a bundle");
  }

  imlvit::Contract contract() const {
    return {shape_[0], shape_[1], note("feed"), std::atoll(note("longest_side").c_str()), note("standin") == "true"};
  }

  std::vector<float> run(const std::vector<uint8_t>& canvases) {
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    uint8_t* pixels = const_cast<uint8_t*>(canvases.data());  // ONNX Runtime only reads an input.
    const auto input = Ort::Value::CreateTensor(memory, pixels, canvases.size(), shape_.data(), shape_.size());
    const char *input_name = "image", *output_name = "probability";
    const auto outputs = session_.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);
    const float* probability = outputs[0].GetTensorData<float>();
    return {probability, probability + outputs[0].GetTensorTypeAndShapeInfo().GetElementCount()};
  }

 private:
  std::string note(const char* key) const {
    const auto metadata = session_.GetModelMetadata();
    const auto value = metadata.LookupCustomMetadataMapAllocated(key, Ort::AllocatorWithDefaultOptions());
    return value ? value.get() : "";
  }

  Ort::Env environment_{ORT_LOGGING_LEVEL_ERROR};
  Ort::Session session_{nullptr};
  std::vector<int64_t> shape_;  // (batch, canvas, canvas, 3)
};

}  // namespace

int main(int count, char** arguments) {
  // ONNX Runtime's official builds report to Microsoft unless this is set before they start.
#ifdef _WIN32
  _putenv_s("ORT_DISABLE_TELEMETRY", "1");
#else
  setenv("ORT_DISABLE_TELEMETRY", "1", 1);
#endif
  return imlvit::program<OnnxModel>(count, arguments, "MODEL.onnx");
}
