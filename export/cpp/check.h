// The self-check: runs the probes that `imlvit-deploy verify --write-probes` wrote, and compares with the reference.
#pragma once

#include <iostream>

#include "image.h"

namespace imlvit {

struct Parity {
  double mean = 0, largest = 0;  // Of the absolute errors.
  double flipped = 0;            // The share of mask pixels that differ.

  // NaN never is.
  bool within(const Parity& limits) const {
    return mean <= limits.mean && largest <= limits.largest && flipped <= limits.flipped;
  }
};

inline std::ostream& operator<<(std::ostream& out, const Parity& parity) {
  return out << "mean error " << parity.mean << ", largest " << parity.largest << ", share flipped " << parity.flipped;
}

inline Parity compare(const std::vector<float>& actual, const std::vector<float>& expected) {
  Parity parity;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double error = std::abs(actual[i] - expected[i]);
    parity.mean += error;
    parity.largest = std::max(parity.largest, error);
    parity.flipped += (actual[i] > kThreshold) != (expected[i] > kThreshold);
  }
  parity.mean /= actual.size();
  parity.flipped /= actual.size();
  return parity;
}

// The file is little-endian, like every machine that ONNX Runtime's packages and TensorRT are made for.
inline std::vector<float> read_floats(const std::filesystem::path& path, size_t count) {
  std::vector<float> values(count);
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(values.data()), count * sizeof(float)) || file.peek() != EOF)
    throw std::runtime_error(path.string() + " does not hold one float32 for each pixel of its probe");
  return values;
}

// Prints a line for each probe, and throws unless all pass.
inline void check(const std::filesystem::path& folder, const Contract& model, const Run& run) {
  Parity limits;
  std::ifstream file(folder / "limits.txt");
  if (!(file >> limits.mean >> limits.largest >> limits.flipped))
    throw std::runtime_error("can't read three numbers from " + (folder / "limits.txt").string());

  int probes = 0, misses = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().stem().string();
    if (name.rfind("probe", 0) != 0 || entry.path().extension() != ".ppm") continue;
    const Image image = read_ppm(entry.path(), model.canvas);  // A probe is already fitted, so no feed applies.
    const std::vector<float> expected = read_floats(folder / (name + ".f32"), image.height * image.width);
    const Parity parity = compare(predict(image, model, run), expected);
    std::cout << (parity.within(limits) ? "pass  " : "MISS  ") << name << ": " << parity << '\n';
    probes += 1;
    misses += !parity.within(limits);
  }
  std::cout << "limits: " << limits << '\n';
  if (probes == 0) throw std::runtime_error(folder.string() + " holds no probes");
  if (misses) throw std::runtime_error(std::to_string(misses) + " of " + std::to_string(probes) + " probes miss parity");
}

}  // namespace imlvit
