#include "format/box.hpp"
#include "format/names.hpp"
#include "interop/check/file_check.hpp"
#include "interop/dcp/dcp.hpp"
#include "interop/import/source_tree.hpp"
#include "interop/sources.hpp"
#include "interop/torch/torch_file.hpp"

#include <set>

namespace dscheckpoint::interop::dcp {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr std::size_t deepest_path = 60;

std::span<Value* const> pairs_in(const Value& dictionary) {
  const std::vector<Value*>* items = torch::dictionary_items(dictionary);
  if (items == nullptr) malformed("there is another value where a dictionary belongs");
  return *items;
}

std::string_view name_in(const Value& value) {
  check_limit("the length of a name", value.string().size(), limits::max_name_bytes);
  if (!is_utf8(value.bytes)) malformed("the name {} is not UTF-8", quote(value.bytes));
  return value.bytes;
}

// A pickle can refer to one value any number of times, and each is spelled out here.
class MetadataReader {
public:
  MetadataReader(std::string_view source, const Poll& poll)
      : root_(*pickle::parse(source, graph_, poll).root),
        budget_bytes_((1U << 20U) + 32 * source.size()) {}

  void add_to(std::vector<Entry>& entries) {
    read_places();
    read_paths();
    std::map<std::string, std::size_t, std::less<>> indexes;
    for (const Entry& entry : entries) indexes.emplace(entry.name, indexes.size());
    const std::span pairs = pairs_in(root_.member("state_dict_metadata"));
    std::set<std::string_view> names;
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      const std::string_view name = name_in(*pairs[i]);
      if (!names.insert(name).second) malformed("the metadata lists {} twice", quote(name));
      Entry entry = about_tensor(name, [&] { return read_entry(name, *pairs[i + 1]); });
      const auto [index, is_new] = indexes.emplace(name, entries.size());
      check_limit("the tensor count", indexes.size(), limits::max_tensors);
      if (is_new) {
        entries.push_back(std::move(entry));
        continue;
      }
      Entry& known = entries[index->second];
      if (std::tie(known.is_tensor, known.dtype, known.shape) !=
          std::tie(entry.is_tensor, entry.dtype, entry.shape)) {
        malformed("the ranks disagree on {}", quote(name));
      }
      known.items.insert(known.items.end(), entry.items.begin(), entry.items.end());
    }
    for (const auto& [key, place] : places_) {
      if (names.contains(key.first)) continue;
      malformed("the metadata has a place for {}, but does not list it", quote(key.first));
    }
  }

private:
  void spend(std::uint64_t bytes) {
    if (bytes > budget_bytes_)
      refuse("the metadata is too large once its references are spelled out");
    budget_bytes_ -= bytes;
  }

  void read_places() {
    const std::span pairs = pairs_in(root_.member("storage_data"));
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      spend(pairs[i]->part(Value::state).items.size());
      const Value* start = pairs[i]->find_member("offset");
      const Shape lengths =
          start == nullptr || start->kind == Kind::none ? Shape() : start->wholes();
      const std::string_view name = name_in(pairs[i]->member("fqn"));
      spend(name.size() + lengths.size());
      places_[{name, lengths}] = pairs[i + 1];
    }
  }

  void read_paths() {
    const Value* paths = root_.find_member("planner_data");
    if (paths == nullptr || paths->kind != Kind::dict) return;
    for (std::size_t i = 0; i < paths->items.size(); i += 2) {
      spend(paths->items[i]->bytes.size());
      if (paths->items[i + 1]->is_sequence()) paths_[paths->items[i]->bytes] = paths->items[i + 1];
    }
  }

  Item item_at(std::string_view name, Box box) {
    const auto found = places_.find({name, box.start});
    if (found == places_.end())
      malformed("the metadata gives no place for its piece at {}", shape_text(box.start));
    const Value& place = *found->second;
    const Value* transforms = place.find_member("transform_descriptors");
    Item item{std::string(name_in(place.member("relative_path"))), place.member("offset").whole(),
              place.member("length").whole(), transforms != nullptr && !transforms->items.empty(),
              std::move(box)};
    spend(64 + name.size() + item.file.size() + 16 * item.box.start.size() +
          place.part(Value::state).items.size());
    format::check_stored_path(item.file);
    return item;
  }

  Entry read_entry(std::string_view name, const Value& value) {
    Entry entry{std::string(name)};
    spend(64 + name.size() + value.part(Value::state).items.size());
    if (const auto path = paths_.find(name); path != paths_.end()) {
      check_limit("the nesting of the state", path->second->items.size(), deepest_path);
      for (const Value* key : path->second->items) {
        spend(32 + key->bytes.size());
        key->kind == Kind::integer ? entry.path.emplace_back(key->whole())
                                   : entry.path.emplace_back(pickle::key_text(*key));
      }
    }
    if (entry.path.empty()) entry.path = {entry.name};
    const Value* chunks = value.find_member("chunks");
    entry.is_tensor = chunks != nullptr;
    if (!entry.is_tensor) {
      entry.items.push_back(item_at(name, {}));
      return entry;
    }
    const Value& properties = value.member("properties");
    const Value& state = properties.part(Value::state);
    spend(state.items.size());
    entry.dtype =
        torch::dtype_named((state.is_sequence() ? state.at(0) : properties.member("dtype")).bytes);
    entry.shape = value.member("size").wholes();
    for (const Value* chunk : chunks->sequence()) {
      spend(1 + chunk->part(Value::state).items.size());
      Box box{chunk->member("offsets").wholes(), chunk->member("sizes").wholes()};
      // An empty piece may start where another does, and then has no place of its own.
      if (std::ranges::count(box.shape, 0) > 0) continue;
      amending([&] { format::check_box(box, entry.shape); },
               [](Fault& fault) { fault.kind = ErrorKind::damaged; });
      entry.items.push_back(item_at(name, std::move(box)));
    }
    return entry;
  }

  pickle::Graph graph_;
  const Value& root_;
  std::uint64_t budget_bytes_;
  std::map<std::pair<std::string_view, Shape>, const Value*> places_; // by name and start
  std::map<std::string_view, const Value*> paths_;
};

// The metadata has no checksum, so it is held against each item's own pickle, which has.
void check_piece(const Region& file, const std::vector<zip::Entry>& entries, const Entry& entry,
                 const Item& item) {
  constexpr std::uint64_t most_bytes = 1 << 16;
  const std::optional<std::size_t> index = torch::Records(entries).find("data.pkl");
  if (!index) malformed("its zip has no data.pkl");
  const zip::Entry& record = entries[*index];
  if (!entry.is_tensor || !entry.dtype || record.deflated() || record.size_bytes > most_bytes)
    return;
  const std::string source = file.read_text(record.data_offset, record.size_bytes);
  const std::uint32_t crc = zip::crc_share_of(record, record.data_offset, bytes_of(source));
  if (record.crc != 0 && crc != record.crc) throw Error(zip::crc_fault(record, crc));
  pickle::Graph graph;
  const std::vector<torch::StorageUse> uses = torch::survey(*pickle::parse(source, graph).root);
  if (uses.size() != 1 || uses[0].name != "value" || uses[0].value->kind != Kind::object) return;
  const torch::Tensor found = torch::tensor_of(uses[0]);
  if (found.dtype == entry.dtype && found.view.shape == item.box.shape) return;
  malformed("a piece is {} {}, and the metadata says {} {}", to_string(found.dtype),
            shape_text(found.view.shape), to_string(*entry.dtype), shape_text(item.box.shape));
}

} // namespace

bool is_metadata_name(std::string_view name) {
  constexpr std::string_view own = ".metadata";
  return name == own || (name.starts_with("__") && name.ends_with(own) &&
                         name.find_first_not_of("0123456789", 2) == name.size() - own.size());
}

void parse_metadata(std::string_view source, const Poll& poll, std::vector<Entry>& entries) {
  MetadataReader(source, poll).add_to(entries);
}

std::vector<Entry> read_metadata(aio::Context& context, const aio::Path& folder,
                                 const std::function<Region(const aio::Path&)>& open_file) {
  std::vector<std::string> names = list_source(context, folder);
  std::erase_if(names, std::not_fn(is_metadata_name));
  if (names.empty()) {
    throw Error(Fault{.kind = ErrorKind::incomplete,
                      .cause = "it has data of torch.distributed.checkpoint, but no .metadata",
                      .path = to_utf8(folder),
                      .advice = "If it was copied, look for that hidden file in the original. Else "
                                "the save did not finish; use an earlier checkpoint"});
  }
  if (names.front() == ".metadata") names.resize(1);
  std::vector<Entry> entries;
  for (const std::string& name : names) {
    const Region file = open_file(folder / name);
    parsing(folder / name, download_advice, [&] {
      check_limit("the size of the metadata", file.size_bytes, pickle::max_bytes);
      parse_metadata(
          file.read_text(0, file.size_bytes), [&] { context.poll(); }, entries);
    });
  }
  return entries;
}

aio::FileStatus data_status(aio::Context& context, const aio::Path& path) {
  if (const auto status = find_source(context, path)) return *status;
  throw Error(Fault{.kind = ErrorKind::damaged,
                    .cause = "the file is missing, and the metadata names it",
                    .operation = "check",
                    .path = to_utf8(path),
                    .advice = "Get another copy of the file"});
}

std::optional<std::vector<zip::Entry>> find_zip(const Region& file, const Entry& entry,
                                                const Item& item) {
  if (!fits(item.offset, item.size_bytes, file.size_bytes)) {
    malformed("the file is truncated: it has {} bytes, and an item ends at {}", file.size_bytes,
              item.offset + item.size_bytes);
  }
  if (item.transformed) return std::nullopt;
  const Region own = file.part(item.offset, item.size_bytes);
  if (entry.is_tensor) { // in the format SAFETENSORS it is the bare elements
    if (entry.dtype && byte_size(*entry.dtype, item.box.shape) == item.size_bytes)
      return std::nullopt;
  } else { // a planner may give any bytes
    constexpr std::uint64_t end_bytes = 22;
    const std::string start = own.read_text(0, 64);
    const std::string end = own.read_text(own.size_bytes - std::min(own.size_bytes, end_bytes), 4);
    const bool is_blank = start.size() == 64 && start.find_first_not_of('\0') == start.npos;
    if (!start.starts_with(zip::local_signature) && end != zip::end_signature && !is_blank)
      return std::nullopt;
  }
  std::vector<zip::Entry> entries = zip::read_directory(own);
  for (zip::Entry& each : entries) {
    zip::locate(each, own.read_text(each.header_offset, zip::local_header_bytes(each)));
    each.header_offset += item.offset;
    each.data_offset += item.offset;
    each.end_offset += item.offset;
  }
  check_piece(file, entries, entry, item);
  return entries;
}

} // namespace dscheckpoint::interop::dcp
