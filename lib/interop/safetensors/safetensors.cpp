#include "interop/safetensors/safetensors.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/endian.hpp"
#include "format/json.hpp"
#include "format/names.hpp"
#include "interop/check/bad_download.hpp"

#include <algorithm>
#include <array>
#include <unordered_map>

namespace dscheckpoint::safetensors {
namespace {

// The limits of the safetensors package.
constexpr std::uint64_t max_header_bytes = 100'000'000;
constexpr std::size_t max_nesting = 127;
constexpr std::string_view metadata_key = "__metadata__";

bool is_supported(DType dtype) { return dtype != DType::c32 && dtype != DType::c128; }

// The package reads a struct from an array too, and an enumeration from {"NAME": null}.
Entry parse_entry(const json::Member& member) {
  const json::Value& info = member.value;
  const std::vector<json::Value> fields =
      info.type() == json::Type::array
          ? info.elements()
          : std::vector{info.at("dtype"), info.at("shape"), info.at("data_offsets")};
  if (fields.size() != 3) malformed("it needs a dtype, a shape and data_offsets");
  std::string_view dtype_name;
  if (fields[0].type() == json::Type::object) {
    const std::vector<json::Member> names = fields[0].members();
    if (names.size() == 1 && names[0].value.type() == json::Type::null) dtype_name = names[0].key;
  } else {
    dtype_name = fields[0].string();
  }
  const std::optional<DType> dtype = parse_dtype(dtype_name);
  if (!dtype || !is_supported(*dtype)) malformed("unknown dtype {}", quote(dtype_name));

  Entry entry{std::string(member.key), *dtype};
  check_limit("the number of dimensions", fields[1].size(), limits::max_rank);
  for (const json::Value& length : fields[1].elements()) entry.shape.push_back(length.whole());
  if (fields[2].size() != 2) malformed("data_offsets must be [begin, end]");
  const std::vector<json::Value> offsets = fields[2].elements();
  entry.offset = offsets[0].whole();
  entry.size_bytes = offsets[1].whole() - entry.offset; // check_entry() catches a wrap-around
  return entry;
}

void check_entry(const Entry& entry, std::uint64_t expected_offset) {
  if (entry.offset != expected_offset) {
    malformed("its bytes start at {}, not {}: tensors overlap or leave a gap", entry.offset,
              expected_offset);
  }
  std::uint64_t count = 1;
  for (const std::uint64_t length : entry.shape) {
    if (length != 0 && count > UINT64_MAX / length) malformed("its shape overflows");
    count *= length;
  }
  const std::uint64_t size = amending([&] { return byte_size(entry.dtype, entry.shape); },
                                      [](Fault& fault) { fault.kind = ErrorKind::damaged; });
  if (size != entry.size_bytes || !fits(entry.offset, size, limits::max_total_bytes)) {
    malformed("{} {} takes {} bytes, but its data_offsets are [{}, {}]", to_string(entry.dtype),
              shape_text(entry.shape), size, entry.offset, entry.offset + entry.size_bytes);
  }
}

} // namespace

std::uint64_t parse_header_length(std::string_view start, std::uint64_t file_bytes) {
  if (file_bytes == 0) malformed("the file is empty, probably from a failed download");
  const bool has_prefix = start.size() >= prefix_bytes;
  const auto length = has_prefix ? format::load<std::uint64_t>(bytes_of(start).data()) : 0;
  if (!has_prefix || length > max_header_bytes) {
    interop::reject_bad_download(start);
    if (start.starts_with("PK\x03\x04")) {
      malformed("it is a zip archive, such as a torch or .npz file, under another name");
    }
  }
  if (length > max_header_bytes) {
    malformed("it is not a safetensors file: its header would be {} bytes, over the limit of {}",
              length, max_header_bytes);
  }
  if (!has_prefix || !fits(prefix_bytes, length, file_bytes)) {
    malformed("the file is truncated inside its header, probably from an unfinished download");
  }
  return length;
}

Header parse_header(std::string_view header, std::uint64_t data_bytes) {
  const json::Document document(header, max_nesting);
  Header out;
  const auto metadata = document.root().find(metadata_key);
  if (metadata && metadata->type() != json::Type::null) {
    for (const json::Member& member : metadata->members()) {
      out.metadata[std::string(member.key)] = member.value.string();
    }
  }
  std::unordered_map<std::string_view, std::size_t> positions;
  for (const json::Member& member : document.root().members()) {
    if (member.key == metadata_key) continue;
    // Of two entries with one name, the package keeps the later.
    const std::size_t position = positions.try_emplace(member.key, positions.size()).first->second;
    check_limit("the tensor count", positions.size(), limits::max_tensors);
    out.tensors.resize(positions.size());
    out.tensors[position] = about_tensor(member.key, [&] { return parse_entry(member); });
  }
  std::ranges::stable_sort(out.tensors, {}, [](const Entry& entry) {
    return std::pair(entry.offset, entry.size_bytes);
  });
  std::uint64_t end = 0;
  for (const Entry& entry : out.tensors) {
    about_tensor(entry.name, [&] { check_entry(entry, end); });
    end += entry.size_bytes;
  }
  if (end > data_bytes) {
    Fault fault{.kind = ErrorKind::damaged,
                .cause = text("the file is truncated, probably from an unfinished download: it has "
                              "{} of the {} bytes of its tensors",
                              data_bytes, end)};
    for (const Entry& entry : out.tensors) {
      if (entry.size_bytes > 0 && entry.offset + entry.size_bytes > data_bytes)
        fault.tensors.push_back(entry.name);
    }
    throw Error(std::move(fault));
  }
  if (end < data_bytes) malformed("{} trailing bytes follow the last tensor", data_bytes - end);
  return out;
}

std::string encode_header(Header& header) {
  std::ranges::stable_sort(header.tensors, std::greater{},
                           [](const Entry& entry) { return element_bits(entry.dtype); });
  json::Writer out;
  out.begin_object();
  if (!header.metadata.empty()) {
    out.key(metadata_key).begin_object();
    for (const auto& [key, value] : header.metadata) out.key(key).string(value);
    out.end_object();
  }
  std::uint64_t end = 0;
  for (Entry& entry : header.tensors) {
    if (entry.name == metadata_key || !is_supported(entry.dtype)) {
      refuse("safetensors cannot hold the {} tensor {}; select the others", to_string(entry.dtype),
             quote(entry.name));
    }
    entry.offset = end;
    end += entry.size_bytes;
    check_limit("the file's size", end, limits::max_total_bytes);
    out.key(entry.name).begin_object().key("dtype").string(to_string(entry.dtype));
    out.key("shape").wholes(entry.shape);
    out.key("data_offsets").wholes(std::array{entry.offset, end}).end_object();
  }
  std::string bytes = std::string(prefix_bytes, '\0') + out.end_object().take();
  bytes.resize(round_up(bytes.size(), 8), ' ');
  const std::uint64_t length = bytes.size() - prefix_bytes;
  check_limit("the size of the safetensors header", length, max_header_bytes);
  format::store(std::as_writable_bytes(std::span(bytes)).data(), length);
  return bytes;
}

bool is_index_name(std::string_view name) {
  return name.ends_with(".json") && name.find(".safetensors.index.") != std::string_view::npos;
}

WeightMap parse_index(std::string_view source) {
  interop::reject_bad_download(source.substr(0, 256));
  if (source.starts_with("\xFF\xFE") || source.starts_with("\xFE\xFF")) {
    malformed("it is UTF-16 text; save it as UTF-8");
  }
  const json::Document document(without_byte_order_mark(source));
  WeightMap weights;
  for (const json::Member& member : document.root().at("weight_map").members()) {
    std::string_view file = member.value.string();
    while (file.starts_with("./")) file.remove_prefix(2);
    amending([&] { format::check_stored_path(file); },
             [](Fault& fault) { fault.kind = ErrorKind::damaged; });
    const auto listed = weights.emplace(member.key, file).first;
    if (listed->second != file) {
      throw Error(Fault{.kind = ErrorKind::damaged,
                        .cause = text("the index puts tensor {} in both {} and {}",
                                      quote(member.key), quote(listed->second), quote(file)),
                        .tensors = {listed->first}});
    }
  }
  return weights;
}

std::string encode_index(const WeightMap& weights, std::uint64_t total_bytes) {
  json::Writer out;
  out.begin_object().key("metadata").begin_object().key("total_size").whole(total_bytes);
  out.end_object().key("weight_map").begin_object();
  for (const auto& [tensor, file] : weights) out.new_line().key(tensor).string(file);
  return out.end_object().end_object().take() + '\n';
}

} // namespace dscheckpoint::safetensors
