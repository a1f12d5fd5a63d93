#include "checkpoint/write/manifest_builder.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/json_cursor.hpp"
#include "format/manifest.hpp"

#include <unordered_map>

namespace dscheckpoint::checkpoint {
namespace {

using TensorIndex = std::unordered_map<std::string_view, std::size_t>;

struct PiecePlace {
  std::size_t tensor;
  std::size_t piece;
};

void check_replica(const TensorData& entry, bool in_group) {
  if (!entry.replica) return;
  const auto [index, holders] = *entry.replica;
  if (index >= holders) refuse("there is no replica {} among {} holders", index, holders);
  if (holders > 1 && !in_group) refuse("it has {} holders, but no group saves it", holders);
}

PiecePlace add_piece(Manifest& manifest, TensorIndex& index, const TensorData& entry,
                     bool in_group) {
  check_replica(entry, in_group);
  const Shape& shape = entry.box ? entry.box->shape : entry.shape;
  const std::uint64_t size = byte_size(entry.dtype, shape);
  if (entry.data.size_bytes() != size) {
    refuse("{} {} takes {} bytes, but {} were given", to_string(entry.dtype), shape_text(shape),
           size, entry.data.size_bytes());
  }
  const auto [found, is_new] = index.try_emplace(entry.name, manifest.tensors.size());
  if (is_new) manifest.tensors.push_back({entry.name, entry.dtype, entry.shape});
  TensorInfo& tensor = manifest.tensors[found->second];
  if (!tensor.pieces.empty() && !entry.box) refuse("the name is used twice");
  if (tensor.dtype != entry.dtype || tensor.shape != entry.shape) {
    refuse("its pieces differ in dtype or shape");
  }
  if (in_group && size == 0) return {found->second, 0}; // the entry only declares the tensor
  tensor.pieces.push_back({entry.box, {}});
  return {found->second, tensor.pieces.size() - 1};
}

std::size_t index_of(const TensorIndex& index, const std::string& name, const std::string& user) {
  const auto found = index.find(name);
  if (found == index.end()) refuse("{} refers to {}, which is no tensor", quote(user), quote(name));
  return found->second;
}

void add_alias(Manifest& manifest, TensorIndex& index, const Alias& alias) {
  const std::size_t target = index_of(index, alias.target, alias.name);
  const TensorInfo& original = manifest.tensors[target];
  TensorInfo tensor{
      alias.name, original.dtype, original.shape, {}, original.alias_of.value_or(target)};
  index.emplace(alias.name, manifest.tensors.size());
  manifest.tensors.push_back(std::move(tensor));
}

FileInfo describe_file(const Manifest& manifest, const TensorIndex& index, const FileData& entry) {
  FileInfo file{.path = entry.path,
                .size_bytes = entry.data.size_bytes(),
                .metadata = entry.metadata,
                .sealed = entry.sealed};
  check_limit("a file's size", file.size_bytes, limits::max_total_bytes);
  for (const std::string& name : entry.tensors) {
    file.tensors.push_back(index_of(index, name, entry.path));
    const TensorInfo& tensor = manifest.tensors[file.tensors.back()];
    file.size_bytes += byte_size(tensor.dtype, tensor.shape);
    check_limit("a file's size", file.size_bytes, limits::max_total_bytes);
  }
  return file;
}

using SealedTensors = std::unordered_map<std::size_t, std::optional<Item>>; // by tensor index

void take_tensors(const Manifest& manifest, const FileInfo& file, SealedTensors& available,
                  std::vector<Item>& items) {
  for (const std::size_t index : file.tensors) {
    const TensorInfo& tensor = manifest.tensors[index];
    if (byte_size(tensor.dtype, tensor.shape) == 0) continue;
    const std::optional<Item> item = std::exchange(available.at(index), std::nullopt);
    if (!item) {
      refuse("the sealed file {} cannot hold tensor {}, which is an alias, a replica, in pieces, "
             "or in a sealed file already",
             quote(file.path), quote(tensor.name));
    }
    items.push_back(*item);
  }
}

void check_state(const std::string& state) {
  if (state.empty()) return;
  amending(
      [&] {
        // The brackets stand for the level of nesting that the manifest adds.
        if (json::checked_size("[" + state + "]") != 1) refuse("it is not one JSON value");
      },
      [](Fault& fault) {
        fault.kind = ErrorKind::usage;
        fault.cause = "the state: " + fault.cause;
      });
}

} // namespace

ManifestBuilder::ManifestBuilder(const Contents& contents, const std::vector<TensorInfo>* held)
    : manifest{.metadata = contents.metadata,
               .directories = contents.directories,
               .state = contents.state} {
  check_state(contents.state);
  TensorIndex index(contents.tensors.size());
  std::vector<PiecePlace> places;
  if (held != nullptr) {
    manifest.tensors = *held;
    for (const TensorInfo& tensor : *held) index.emplace(tensor.name, index.size());
  }
  manifest.tensors.reserve(contents.tensors.size() + contents.aliases.size());
  for (const TensorData& entry : contents.tensors) {
    places.push_back(about_tensor(
        entry.name, [&] { return add_piece(manifest, index, entry, held != nullptr); }));
  }
  for (const Alias& alias : contents.aliases) add_alias(manifest, index, alias);
  for (const FileData& entry : contents.files) {
    manifest.files.push_back(describe_file(manifest, index, entry));
  }
  format::check_contents(manifest,
                         held != nullptr ? format::Coverage::part : format::Coverage::whole);

  SealedTensors sealed_tensors;
  for (const FileInfo& file : manifest.files) {
    if (!file.sealed) continue;
    for (const std::size_t tensor : file.tensors) sealed_tensors[tensor];
  }
  for (std::size_t i = 0; i < contents.tensors.size(); ++i) {
    const TensorData& entry = contents.tensors[i];
    if (entry.data.size_bytes() == 0) continue;
    Piece& piece = manifest.tensors[places[i].tensor].pieces[places[i].piece];
    const Item item{&entry.data, entry.dtype, &entry.name, false, &piece.data};
    const auto sealed_tensor = sealed_tensors.find(places[i].tensor);
    if (sealed_tensor == sealed_tensors.end()) {
      items.push_back(item);
    } else if (!entry.box && !entry.replica) {
      sealed_tensor->second = item;
    }
  }
  for (std::size_t i = 0; i < contents.files.size(); ++i) {
    const FileData& entry = contents.files[i];
    FileInfo& file = manifest.files[i];
    std::vector<Item>& own =
        entry.sealed ? sealed.emplace_back(SealedItems{&entry.path}).items : items;
    if (entry.data.size_bytes() > 0)
      own.push_back({&entry.data, DType::u8, &entry.path, true, &file.data});
    if (entry.sealed) take_tensors(manifest, file, sealed_tensors, own);
  }
}

} // namespace dscheckpoint::checkpoint
