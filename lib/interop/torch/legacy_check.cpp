// check_legacy_torch(): the format before torch 1.6. It is five pickles (a magic number, a version,
// a description of the machine, the state, the keys of the storages), and then each storage after
// its element count.
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/endian.hpp"
#include "interop/check/file_check.hpp"
#include "interop/torch/torch_file.hpp"

#include <algorithm>
#include <array>

namespace dscheckpoint::interop {
namespace {

struct LegacyStorage {
  torch::Storage storage;
  std::vector<std::string> tensors;
};

} // namespace

std::vector<TensorSpan> legacy_layout(const Region& file, std::string_view start) {
  pickle::Graph graph;
  std::array<pickle::Parsed, 5> pickles;
  std::uint64_t end = 0;
  for (pickle::Parsed& parsed : pickles) {
    parsed = pickle::parse(start.substr(end), graph);
    end += parsed.size_bytes;
  }
  if (pickles[0].root->bytes != torch::legacy_magic.substr(2) || pickles[1].root->number != 1001) {
    malformed("its magic number or its version is not torch's");
  }
  std::unordered_map<std::string_view, LegacyStorage> storages;
  for (const pickle::Value* id : pickles[3].persistent_ids) {
    if (torch::is_module_source(*id)) continue;
    const torch::Storage storage = torch::parse_storage(*id);
    storages[storage.key].storage = storage;
  }
  for (torch::StorageUse& use : torch::survey(*pickles[3].root)) {
    LegacyStorage& used = storages[use.key];
    about_tensor(use.name, [&] {
      torch::check_storage_size(use.key, use.reach_bytes, used.storage.size_bytes);
    });
    used.tensors.push_back(std::move(use.name));
  }

  std::vector<TensorSpan> spans;
  Fault truncation{.kind = ErrorKind::damaged};
  for (const pickle::Value* key : pickles[4].root->sequence()) {
    auto found = storages.extract(key->string());
    if (!found) malformed("it lists the storage {}, which nothing uses", quote(key->bytes));
    const auto& [storage, tensors] = found.mapped();
    const std::string count = file.read_text(end, 8);
    if (count.size() == 8 && format::load<std::uint64_t>(bytes_of(count).data()) !=
                                 storage.size_bytes / storage.element_bytes) {
      malformed("the storage {} does not have the size that the pickle gives", quote(storage.key));
    }
    for (const std::string& name : tensors) spans.push_back({name, {end + 8, storage.size_bytes}});
    end += 8 + storage.size_bytes;
    if (end > limits::max_total_bytes) malformed("the size of its storages overflows");
    if (end > file.size_bytes) {
      truncation.tensors.insert(truncation.tensors.end(), tensors.begin(), tensors.end());
    }
  }
  if (!storages.empty()) malformed("{} missing", counted(storages.size(), "storage"));
  if (end > file.size_bytes) {
    truncation.cause = text("the file is truncated, probably by an unfinished save or download: it "
                            "has {} of its {} bytes",
                            file.size_bytes, end);
    throw Error(std::move(truncation));
  }
  return spans;
}

void check_legacy_torch(FileScan& scan, FileCheck& check) {
  const Region& file = scan.region();
  std::vector<TensorSpan> spans;
  // Nothing says how long the pickles are.
  for (std::uint64_t size = 256 << 10;; size *= 4) {
    try {
      spans = legacy_layout(file, file.read_text(0, size));
      break;
    } catch (const Error& error) {
      const Fault& fault = error.fault();
      const bool needs_more = fault.path.empty() && fault.bytes_expected &&
                              size < file.size_bytes && *fault.bytes_expected <= file.size_bytes;
      if (!needs_more) throw;
      check_limit("the size of the pickle", size + 1, max_checked_pickle_bytes);
    }
  }
  scan_unchecksummed(scan, spans, check);
}

} // namespace dscheckpoint::interop
