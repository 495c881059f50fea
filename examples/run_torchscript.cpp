// Runs an exported TorchScript file on a tensor of ones:  run_torchscript model.pt cuda:1 1 3 224 224
#include <ATen/ATen.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/version.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <regex>

// An older libtorch dies in its parser with a message that says nothing of versions, so ask the manifest first.
static bool written_by_newer_torch(const std::string& path) {
  std::ifstream file(path + ".json");
  const std::string manifest(std::istreambuf_iterator<char>(file), {});
  std::smatch found;
  if (!std::regex_search(manifest, found, std::regex(R"("torch": *"(\d+)\.(\d+))"))) return false;
  if (std::pair(std::stoi(found[1]), std::stoi(found[2])) <= std::pair(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR)) return false;
  std::cerr << path << " was written by torch " << found[1] << "." << found[2] << ", and this is libtorch " << TORCH_VERSION
            << ". Upgrade libtorch, or export with this version.\n";
  return true;
}

int main(int count, char** arguments) {
  if (count < 4) {
    std::cerr << "usage: run_torchscript FILE DEVICE SIZE...\n";
    return 2;
  }
  if (written_by_newer_torch(arguments[1])) return 1;
  const c10::Device device(arguments[2]);
  std::vector<int64_t> sizes;
  for (int index = 3; index < count; ++index) sizes.push_back(std::stoll(arguments[index]));

  c10::InferenceMode inference;
  auto module = torch::jit::load(arguments[1], device);
  const auto result = module.forward({at::ones(sizes, device)}).toTensor().flatten().cpu();
  for (int64_t index = 0; index < result.numel(); ++index) std::cout << result[index].item<double>() << "\n";
}
