#include "interop/torch/container.hpp"

#include "base/failure.hpp"
#include "format/endian.hpp"

#include <algorithm>
#include <array>

namespace dscheckpoint::torch {
namespace {

using interop::Region;

// A pickled module's class comes as the ID ("module", class, file, source code).
pickle::Value* class_behind(const pickle::Value& id) {
  return id.is_sequence() && id.items.size() > 1 && id.at(0).bytes == "module" ? id.items[1]
                                                                               : nullptr;
}

[[noreturn]] void fail_truncated(const Container& container, const Region& file, std::uint64_t end,
                                 const std::map<std::string_view, Region>& whole) {
  Fault fault{.kind = ErrorKind::damaged,
              .cause = text("the file is truncated, probably by an unfinished save or download: it "
                            "has {} of its {} bytes",
                            file.size_bytes, end)};
  for (StorageUse& use : survey(*container.root)) {
    if (!whole.contains(use.key)) fault.tensors.push_back(std::move(use.name));
  }
  throw Error(std::move(fault));
}

// Five pickles (a magic number, a version, a description of the machine, the state, the keys of the
// storages), and then each storage after its element count.
Container read_legacy(const Region& file, std::uint64_t start_bytes, const interop::Poll& poll) {
  Container container{.content_bytes = file.size_bytes};
  const std::string_view start = container.graph.keep(file.read_text(0, start_bytes));
  std::array<pickle::Parsed, 5> pickles;
  std::uint64_t end = 0;
  for (pickle::Parsed& parsed : pickles) {
    parsed = pickle::parse(start.substr(end), container.graph, poll, class_behind);
    end += parsed.size_bytes;
  }
  if (pickles[0].root->bytes != legacy_magic.substr(2) || pickles[1].root->number != 1001) {
    malformed("its magic number or its version is not torch's");
  }
  container.root = pickles[3].root;
  container.pickle_bytes = end;
  std::unordered_map<std::string_view, Storage> wanted;
  for (const pickle::Value* id : pickles[3].persistent_ids) {
    const Storage storage = parse_storage(*id);
    wanted[storage.key] = storage;
  }
  std::map<std::string_view, Region> storages;
  for (const pickle::Value* key : pickles[4].root->sequence()) {
    const auto found = wanted.extract(key->string());
    if (!found) malformed("it lists the storage {}, which nothing uses", quote(key->bytes));
    const Storage& storage = found.mapped();
    const std::string count = file.read_text(end, 8);
    if (count.size() == 8 && format::load<std::uint64_t>(bytes_of(count).data()) !=
                                 storage.size_bytes / storage.element_bytes) {
      malformed("the storage {} does not have the size that the pickle gives", quote(storage.key));
    }
    end += 8 + storage.size_bytes;
    if (end > limits::max_total_bytes) malformed("the size of its storages overflows");
    if (end > file.size_bytes) continue;
    storages[storage.key] = file.part(end - storage.size_bytes, storage.size_bytes);
  }
  if (!wanted.empty()) malformed("{} missing", counted(wanted.size(), "storage"));
  if (end > file.size_bytes) fail_truncated(container, file, end, storages);
  container.storage = [all = std::move(storages)](std::string_view key) { return all.at(key); };
  return container;
}

} // namespace

Container open_zipped(interop::Archive& archive, const interop::Poll& poll) {
  const auto read_record = [&](std::size_t index, std::uint64_t most_bytes) {
    std::string bytes = archive.region(index).read_text(0, most_bytes);
    archive.confirm(index);
    return bytes;
  };
  const auto records = std::make_shared<const Records>(archive.entries());
  const std::optional<std::size_t> pickle = records->find("data.pkl");
  if (!pickle) refuse("it has no data.pkl, so torch.save did not write it");
  Container container{.pickle_bytes = archive.entries()[*pickle].size_bytes,
                      .content_bytes = archive.size_bytes(),
                      .is_script = records->find("constants.pkl").has_value()};
  if (const std::optional<std::size_t> index = records->find("byteorder")) {
    const std::string order = read_record(*index, 16);
    container.big_endian = order == "big";
    if (order != "big" && order != "little")
      malformed("the byte order {} is unknown", quote(order));
  }
  check_limit("the size of the pickle", container.pickle_bytes, pickle::max_bytes);
  const std::string_view source = container.graph.keep(read_record(*pickle, pickle::max_bytes));
  container.root = pickle::parse(source, container.graph, poll).root;
  container.storage = [&archive, records](std::string_view key) {
    return archive.region(records->storage(key));
  };
  container.note_tensor = [&archive, records](std::string_view key, const std::string& tensor) {
    archive.note_tensor(records->storage(key), tensor);
  };
  return container;
}

Container open_legacy(const Region& file, std::size_t most_pickle_bytes,
                      const interop::Poll& poll) {
  if (starts_as_legacy_tar(file.read_text(0, 2048))) {
    return open_legacy_tar(file, most_pickle_bytes, poll);
  }
  // Nothing says how long the pickles are.
  for (std::uint64_t size = 256 << 10;; size *= 4) {
    try {
      return read_legacy(file, size, poll);
    } catch (const Error& error) {
      const Fault& fault = error.fault();
      const bool needs_more = fault.path.empty() && fault.bytes_expected &&
                              size < file.size_bytes && *fault.bytes_expected <= file.size_bytes;
      if (!needs_more) throw;
      check_limit("the size of the pickle", size + 1, most_pickle_bytes);
    }
  }
}

} // namespace dscheckpoint::torch
