// A torch file's pickle and storages, in whichever of torch's three formats it has.
#pragma once

#include "interop/torch/torch_file.hpp"
#include "interop/zip/archive.hpp"

namespace dscheckpoint::torch {

struct Container {
  pickle::Graph graph;
  const pickle::Value* root = nullptr;
  std::uint64_t pickle_bytes = 0;
  std::uint64_t content_bytes = 0;
  bool big_endian = false;
  bool is_script = false; // a TorchScript archive
  // Throws if it is missing.
  std::function<interop::Region(std::string_view key)> storage;
  std::function<void(std::string_view key, const std::string& tensor)> note_tensor = [](auto,
                                                                                        auto) {};
};

// Reads and checks the pickle. The archive must outlive the result.
Container open_zipped(interop::Archive& archive, const interop::Poll& poll);

// Either format from before torch 1.6. A truncated file's fault names the tensors that it lacks.
Container open_legacy(const interop::Region& file, std::size_t most_pickle_bytes,
                      const interop::Poll& poll);

// The older of them, which is a tar archive.
bool starts_as_legacy_tar(std::string_view start); // of at least 2 KiB
Container open_legacy_tar(const interop::Region& file, std::size_t most_pickle_bytes,
                          const interop::Poll& poll);

} // namespace dscheckpoint::torch
