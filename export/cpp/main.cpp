// Runs a bundle's model.onnx through ONNX Runtime's C++ API: a binary PPM in, a PGM mask out.
#include <onnxruntime_cxx_api.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

int64_t header_number(std::istream& file) {
  std::string comment;
  while ((file >> std::ws).peek() == '#') std::getline(file, comment);
  int64_t number = 0;
  file >> number;
  return number;
}

std::string note(const Ort::Session& session, const char* key) {
  auto value = session.GetModelMetadata().LookupCustomMetadataMapAllocated(key, Ort::AllocatorWithDefaultOptions());
  return value ? value.get() : "";
}

void write_mask(const std::filesystem::path& bundle, const std::string& image_path, const std::string& mask_path) {
  std::ifstream image(image_path, std::ios::binary);
  std::string magic;
  image >> magic;
  const int64_t width = header_number(image), height = header_number(image), white = header_number(image);
  image.get();
  if (!image || magic != "P6" || white != 255 || width < 1 || height < 1)
    throw std::runtime_error(image_path + " is not an 8-bit binary PPM");
  if (std::filesystem::exists(mask_path) && std::filesystem::equivalent(image_path, mask_path))
    throw std::runtime_error("the mask would overwrite the image");

  Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
  environment.DisableTelemetryEvents();
  Ort::Session session(environment, (bundle / "model.onnx").c_str(), Ort::SessionOptions());
  // (batch, canvas, canvas, 3)
  const auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  const int64_t canvas = shape[1];
  if (note(session, "standin") == "true") std::cerr << "warning: stand-in weights detect nothing\n";
  if (note(session, "feed") == "stretch" && (width != canvas || height != canvas))
    throw std::runtime_error("this model needs the image stretched to a square of " + std::to_string(canvas));
  if (width > canvas || height > canvas)
    throw std::runtime_error("shrink the image until its longer side is " + std::to_string(canvas));

  // The image goes in the top left of a black canvas. The graph does the normalising.
  std::vector<uint8_t> pixels(shape[0] * canvas * canvas * 3);
  for (int64_t y = 0; y < height; ++y) image.read(reinterpret_cast<char*>(&pixels[y * canvas * 3]), width * 3);
  if (!image) throw std::runtime_error(image_path + " is truncated");

  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  auto input = Ort::Value::CreateTensor(memory, pixels.data(), pixels.size(), shape.data(), shape.size());
  const char *input_name = "image", *output_name = "probability";
  auto outputs = session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);
  const float* probability = outputs[0].GetTensorData<float>();

  std::ofstream mask(mask_path, std::ios::binary);
  mask << "P5\n" << width << ' ' << height << "\n255\n";
  for (int64_t y = 0; y < height; ++y)
    for (int64_t x = 0; x < width; ++x) mask.put(probability[y * canvas + x] > 0.5f ? '\xff' : '\0');
  if (!mask.flush()) throw std::runtime_error("can't write " + mask_path);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) {
    std::cerr << "usage: imlvit_mask BUNDLE IMAGE.ppm MASK.pgm\n";
    return 2;
  }
  // ONNX Runtime's official builds report to Microsoft unless this is set before they start.
#ifdef _WIN32
  _putenv_s("ORT_DISABLE_TELEMETRY", "1");
#else
  setenv("ORT_DISABLE_TELEMETRY", "1", 1);
#endif
  try {
    write_mask(arguments[1], arguments[2], arguments[3]);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
