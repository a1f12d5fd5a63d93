#include "interop/dcp/metadata_write.hpp"

#include "base/failure.hpp"
#include "format/state/plain_values.hpp"
#include "interop/torch/pickle_write.hpp"
#include "interop/torch/torch_file.hpp"

#include <algorithm>

namespace dscheckpoint::interop::dcp {
namespace {

// A list is one item unless it holds a mapping or a tensor.
bool is_one_item(const json::Value& node) {
  if (state::is_mapping_tag(state::tag_of(node))) return false;
  return node.type() != json::Type::array ||
         std::ranges::all_of(node.elements(), [](const json::Value& each) {
           return !state::tensor_name_of(each) && is_one_item(each);
         });
}

void add_items(const json::Value& node, const Entry& place,
               std::vector<std::pair<Entry, json::Value>>& found) {
  if (is_one_item(node)) return void(found.emplace_back(place, node));
  const auto descend = [&](const auto& key, const json::Value& value) {
    Entry inner{text("{}{}{}", place.name, place.path.empty() ? "" : ".", key), place.path};
    inner.path.emplace_back(key);
    add_items(value, inner, found);
  };
  if (node.type() == json::Type::array) {
    for (std::uint64_t index = 0; const json::Value& each : node.elements()) descend(index++, each);
    return;
  }
  for (const state::Entry& entry : state::entries_in(node.at(state::tag_of(node)))) {
    descend(entry.key ? state::key_text(*entry.key) : std::string(entry.name.value_or("")),
            entry.value);
  }
}

class MetadataWriter {
public:
  std::string run(std::span<const Entry> entries) {
    const auto table = [&](std::string_view name, void (MetadataWriter::*write)(const Entry&)) {
      out_.string(name).empty_dict().mark();
      for (const Entry& entry : entries) (this->*write)(entry);
      out_.set_items();
    };
    begin_object("Metadata");
    table("state_dict_metadata", &MetadataWriter::write_description);
    table("planner_data", &MetadataWriter::write_path);
    table("storage_data", &MetadataWriter::write_place);
    out_.string("version").string("1.0.0");
    end_object();
    return out_.finish();
  }

private:
  static constexpr std::string_view metadata_module = "torch.distributed.checkpoint.metadata";

  // The names and values of its fields follow in turn.
  void begin_object(std::string_view name, std::string_view module = metadata_module) {
    out_.global(module, name).mark().end_new().empty_dict().mark();
  }
  void end_object() { out_.set_items().build(); }
  void write_size(std::string_view field, const Shape& shape) {
    out_.string(field).begin_call("torch.Size").wholes(shape).end_call();
  }

  void write_description(const Entry& entry) {
    out_.string(entry.name);
    if (!entry.is_tensor)
      return void(out_.global(metadata_module, "BytesStorageMetadata").mark().end_new());
    const std::optional<torch::TypeNames> names = torch::names_of(entry.dtype.value());
    if (!names || entry.dtype == DType::f4)
      refuse("{} cannot be written to a DCP folder, for its dtype", quote(entry.name));
    begin_object("TensorStorageMetadata");
    out_.string("properties").global(metadata_module, "TensorProperties").mark().end_new();
    out_.mark().global(names->dtype);
    out_.begin_call("torch.serialization._get_layout")
        .string("torch.strided")
        .end_call()
        .boolean(false);
    out_.global(metadata_module, "_MEM_FORMAT_ENCODING").mark().integer(0).end_call();
    out_.boolean(false).tuple().build();
    write_size("size", entry.shape);
    out_.string("chunks").empty_list().mark();
    begin_object("ChunkStorageMetadata");
    write_size("offsets", Shape(entry.shape.size()));
    write_size("sizes", entry.shape);
    end_object();
    out_.append();
    end_object();
  }

  void write_path(const Entry& entry) {
    out_.string(entry.name).mark();
    for (const auto& step : entry.path) {
      const auto* key = std::get_if<std::string>(&step);
      key != nullptr ? out_.string(*key) : out_.whole(std::get<std::uint64_t>(step));
    }
    out_.tuple();
  }

  void write_place(const Entry& entry) {
    begin_object("MetadataIndex");
    out_.string("fqn").string(entry.name).string("index").none();
    if (entry.is_tensor) write_size("offset", Shape(entry.shape.size()));
    end_object();
    const Item& item = entry.items.at(0);
    begin_object("_StorageInfo", "torch.distributed.checkpoint.filesystem");
    out_.string("relative_path").string(item.file).string("offset").whole(item.offset);
    out_.string("length").whole(item.size_bytes);
    end_object();
  }

  pickle::Writer out_;
};

} // namespace

std::vector<std::pair<Entry, json::Value>> flatten(const json::Value& root) {
  std::vector<std::pair<Entry, json::Value>> found;
  add_items(root, {}, found);
  return found;
}

std::string encode_metadata(std::span<const Entry> entries) {
  return MetadataWriter().run(entries);
}

} // namespace dscheckpoint::interop::dcp
