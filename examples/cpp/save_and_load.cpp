// Saves two tensors from memory, lists them, reads a slice of one, and verifies the checkpoint.
#include <dscheckpoint/dscheckpoint.hpp>

#include <array>
#include <iostream>
#include <numeric>
#include <vector>

namespace dsc = dscheckpoint;

namespace {

void save_model(const std::filesystem::path& path) {
  std::vector<float> weight(std::size_t{1024} * 256);
  std::iota(weight.begin(), weight.end(), 0.0F);
  const std::array<std::int64_t, 1> step{1000};

  dsc::Contents contents;
  contents.add("embed.weight", dsc::DType::f32, {1024, 256}, weight);
  contents.add("step", dsc::DType::i64, {}, step);
  contents.aliases.push_back({"head.weight", "embed.weight"}); // tied weights are stored once
  contents.metadata["run"] = "example";

  dsc::SaveOptions options;
  options.overwrite = true;
  const dsc::SaveResult result = dsc::save(contents, path, options); // durable once it returns
  std::cout << "saved " << result.content_bytes << " bytes\n";
}

void read_model(const std::filesystem::path& path) {
  const dsc::Reader reader(path);
  for (const dsc::TensorInfo& tensor : reader.outline().tensors) {
    std::cout << tensor.name << ' ' << dsc::to_string(tensor.dtype) << '\n';
  }

  // Only the block that holds these six values is read, and it is checked first.
  std::array<float, 6> corner{};
  reader.read_into("head.weight", corner, dsc::Box{.start = {2, 0}, .shape = {2, 3}});
  std::cout << "slice:";
  for (const float value : corner) std::cout << ' ' << value;
  std::cout << '\n';
}

} // namespace

int main(int count, char** arguments) {
  if (count != 2) {
    std::cerr << "usage: save_and_load CHECKPOINT\n";
    return 2;
  }
  try {
    save_model(arguments[1]);
    read_model(arguments[1]);
    const dsc::VerifyReport report = dsc::verify(arguments[1]);
    for (const dsc::Fault& fault : report.faults) std::cerr << fault.describe() << '\n';
    std::cout << (report.ok() ? "intact\n" : "damaged\n");
    return report.ok() ? 0 : 1;
  } catch (const dsc::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
