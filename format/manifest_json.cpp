#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/checksum.hpp"
#include "format/index_json.hpp"
#include "format/json.hpp"
#include "format/json_cursor.hpp"
#include "format/manifest.hpp"
#include "format/manifest_values.hpp"
#include "format/parity.hpp"
#include "format/sealed.hpp"
#include "format/segment.hpp"

#include <array>
#include <charconv>

namespace dscheckpoint::format {
namespace {

constexpr std::string_view format_name = "dscheckpoint";
constexpr std::string_view tiered_feature = "tiered-codec";
// A release that did not know of pruning would resume from such a step as if it were whole.
constexpr std::string_view pruned_feature = "pruned";

void write_metadata(json::Writer& out, const Metadata& metadata) {
  out.key("metadata").begin_object();
  for (const auto& [key, value] : metadata) out.key(key).string(value);
  out.end_object();
}

void write_extents(json::Writer& out, const std::vector<Extent>& extents) {
  out.key("data").begin_array();
  for (const Extent& extent : extents) {
    out.wholes(std::array{extent.shard, extent.offset, extent.size_bytes});
  }
  out.end_array();
}

void write_tensor(json::Writer& out, const TensorInfo& tensor) {
  out.begin_object().key("name").string(tensor.name);
  out.key("dtype").string(to_string(tensor.dtype)).key("shape").wholes(tensor.shape);
  if (tensor.alias_of) {
    out.key("alias_of").whole(*tensor.alias_of);
  } else if (tensor.tiling) {
    out.key("tiling").whole(*tensor.tiling);
  } else if (tensor.pieces.size() == 1 && !tensor.pieces.front().box) {
    write_extents(out, tensor.pieces.front().data);
  } else {
    out.key("pieces").begin_array();
    for (const Piece& piece : tensor.pieces) {
      const Box& box = piece.box.value();
      out.begin_object().key("start").wholes(box.start).key("shape").wholes(box.shape);
      write_extents(out, piece.data);
      out.end_object();
    }
    out.end_array();
  }
  out.end_object();
}

void write_file(json::Writer& out, const FileInfo& file) {
  out.begin_object().key("path").string(file.path).key("size").whole(file.size_bytes);
  write_extents(out, file.data);
  if (!file.tensors.empty()) {
    out.key("tensors").begin_array();
    for (const std::size_t index : file.tensors) out.whole(index);
    out.end_array();
  }
  if (!file.metadata.empty()) write_metadata(out, file.metadata);
  if (file.sealed) out.key("sealed").boolean(true);
  if (file.checksum) out.key("checksum").string(to_hex(*file.checksum));
  out.end_object();
}

void write_shard(json::Writer& out, const ShardInfo& shard) {
  out.begin_object().key("name").string(shard.name).key("size").whole(shard.size_bytes);
  out.key("blocks").whole(shard.block_count);
  out.key("table_checksum").string(to_hex(shard.table_checksum));
  if (shard.parity) {
    out.key("parity").begin_object().key("rows").whole(shard.parity->rows);
    out.key("row_size").whole(shard.parity->row_bytes);
    out.key("table_checksum").string(to_hex(shard.parity->table_checksum)).end_object();
  }
  if (shard.tiered) out.key("tiered").boolean(true);
  if (const std::optional<SealedPart>& part = shard.sealed) {
    out.key("sealed").begin_object().key("path").string(part->path).key("name").string(part->name);
    out.key("file_size").whole(part->file_bytes).key("offset").whole(part->offset);
    out.key("size").whole(part->size_bytes);
    if (part->in_place) out.key("in_place").boolean(true);
    out.end_object();
  }
  if (shard.xor_parity) {
    out.key("xor_parity").begin_object().key("id").string(shard.xor_parity->id);
    out.key("covers").wholes(shard.xor_parity->covers).end_object();
  }
  out.end_object();
}

void write_run(json::Writer& out, const RunRecord& run) {
  out.key("run").begin_object().key("id").string(run.id);
  out.key("step").whole(run.step).key("sequence").whole(run.sequence);
  if (run.metric) out.key("metric").string(text("{}", *run.metric));
  if (run.higher_is_better) out.key("best").string(*run.higher_is_better ? "max" : "min");
  if (!run.pruned.empty()) out.key("pruned").strings(run.pruned);
  if (!run.lineage.empty()) {
    out.key("lineage").begin_array();
    for (const LaunchSpan& span : run.lineage) {
      out.begin_array().string(span.launch).whole(span.first).whole(span.last).end_array();
    }
    out.end_array();
  }
  out.end_object();
}

template <class Entry, class Write>
void write_list(json::Writer& out, std::string_view key, const std::vector<Entry>& entries,
                Write write) {
  out.new_line().key(key).begin_array();
  for (const Entry& entry : entries) write(out.new_line(), entry);
  out.end_array();
}

std::vector<Extent> read_extents(const json::Value& list) {
  return read_list(list, "the number of extents", SIZE_MAX, read_extent);
}

Metadata read_metadata(const std::optional<json::Value>& object) {
  Metadata metadata;
  if (!object) return metadata;
  for (const json::Member& member : object->members()) {
    metadata[std::string(member.key)] = member.value.string();
  }
  return metadata;
}

Piece read_piece(const json::Value& entry) {
  return {Box{read_shape(entry.at("start")), read_shape(entry.at("shape"))},
          read_extents(entry.at("data"))};
}

TensorInfo read_tensor(bool has_index, const json::Value& entry) {
  TensorInfo tensor{.name = std::string(entry.at("name").string())};
  const std::string_view dtype_name = entry.at("dtype").string();
  const std::optional<DType> dtype = parse_dtype(dtype_name);
  if (!dtype) {
    refuse("tensor {} has the dtype {}, which this release does not know; upgrade dscheckpoint",
           quote(tensor.name), quote(dtype_name));
  }
  tensor.dtype = *dtype;
  tensor.shape = read_shape(entry.at("shape"));
  const auto data = entry.find("data");
  const auto pieces = entry.find("pieces");
  const auto alias = entry.find("alias_of");
  const auto tiling = has_index ? entry.find("tiling") : std::nullopt;
  if ((data ? 1 : 0) + (pieces ? 1 : 0) + (tiling ? 1 : 0) + (alias ? 1 : 0) != 1) {
    malformed("tensor {} needs exactly one of data, pieces, tiling and alias_of",
              quote(tensor.name));
  }
  if (tiling) tensor.tiling = tiling->whole();
  if (data) tensor.pieces.push_back({std::nullopt, read_extents(*data)});
  if (alias) tensor.alias_of = alias->whole();
  if (pieces) {
    tensor.pieces =
        read_list(*pieces, "the number of pieces", limits::max_pieces_per_tensor, read_piece);
  }
  return tensor;
}

FileInfo read_file(const json::Value& entry) {
  FileInfo file{.path = std::string(entry.at("path").string()),
                .size_bytes = entry.at("size").whole(),
                .data = read_extents(entry.at("data")),
                .metadata = read_metadata(entry.find("metadata"))};
  if (const auto tensors = entry.find("tensors")) {
    file.tensors = read_list(*tensors, "the number of tensors", limits::max_tensors,
                             [](const json::Value& index) { return std::size_t{index.whole()}; });
  }
  const auto sealed = entry.find("sealed");
  file.sealed = sealed && sealed->boolean();
  if (const auto sum = entry.find("checksum")) {
    file.checksum = from_hex(sum->string());
    if (!file.checksum) malformed("the checksum of {} is not 32 hex digits", quote(file.path));
  }
  return file;
}

Checksum read_table_checksum(const json::Value& entry) {
  const std::optional<Checksum> table = from_hex(entry.at("table_checksum").string());
  if (!table) malformed("a table_checksum is not 32 hex digits");
  return *table;
}

ShardInfo read_shard(const json::Value& entry) {
  ShardInfo shard{std::string(entry.at("name").string()), entry.at("size").whole(),
                  entry.at("blocks").whole(), read_table_checksum(entry)};
  if (const auto parity = entry.find("parity")) {
    shard.parity = {parity->at("rows").whole(), parity->at("row_size").whole(),
                    read_table_checksum(*parity)};
    ParityShape::of(shard).check();
  }
  const auto tiered = entry.find("tiered");
  shard.tiered = tiered && tiered->boolean();
  if (const auto part = entry.find("sealed")) {
    shard.sealed = {std::string(part->at("path").string()), std::string(part->at("name").string()),
                    part->at("file_size").whole(), part->at("offset").whole(),
                    part->at("size").whole()};
    const auto in_place = part->find("in_place");
    shard.sealed->in_place = in_place && in_place->boolean();
  }
  if (const auto sum = entry.find("xor_parity")) {
    shard.xor_parity = {std::string(sum->at("id").string()),
                        read_list(sum->at("covers"), "the shard count", limits::max_shards,
                                  [](const json::Value& distance) { return distance.whole(); })};
  }
  return shard;
}

RunRecord read_run(const json::Value& entry) {
  RunRecord run{std::string(entry.at("id").string()), entry.at("step").whole(),
                entry.at("sequence").whole()};
  if (const auto metric = entry.find("metric")) {
    const std::string_view digits = metric->string();
    const char* end = digits.data() + digits.size();
    const auto parsed = parse_real(digits, run.metric.emplace());
    if (parsed.ec != std::errc() || parsed.ptr != end) malformed("the metric is not a number");
  }
  if (const auto best = entry.find("best")) run.higher_is_better = best->string() == "max";
  if (const auto pruned = entry.find("pruned")) {
    for (const json::Value& pattern : pruned->elements()) run.pruned.emplace_back(pattern.string());
  }
  if (const auto lineage = entry.find("lineage")) {
    for (const json::Value& span : lineage->elements()) {
      const std::vector<json::Value> fields = span.elements();
      if (fields.size() < 3) malformed("a span of the lineage has fewer than three fields");
      run.lineage.push_back(
          {std::string(fields[0].string()), fields[1].whole(), fields[2].whole()});
    }
  }
  return run;
}

std::string stamp_of(std::string_view rest) {
  return text("{}{}\",", manifest_opening, to_hex(checksum(bytes_of(rest))));
}

// Whether it is still a manifest as JSON, but no longer starts with our two lines.
bool is_reformatted(std::string_view source) {
  constexpr std::string_view second_line = "\n\"format\":";
  if (source.substr(std::min(source.size(), manifest_stamp_bytes)).starts_with(second_line))
    return false;
  try {
    return json::Document(source).root().at("format").string() == format_name;
  } catch (const Error&) {
    return false;
  }
}

// Names what has happened to a manifest that fails its checksum, where that can be told.
void explain_text_tools(std::string_view source) {
  const auto fail_as = [](std::string cause, std::string advice) {
    throw Error(
        Fault{.kind = ErrorKind::damaged, .cause = std::move(cause), .advice = std::move(advice)});
  };
  if (undo_text_conversion(source)) {
    fail_as("checksum mismatch: the manifest's line endings or its byte order mark were "
            "changed, as by git's autocrlf (CRLF) or an editor",
            "Run `dscheckpoint repair` on the checkpoint, and mark its files as binary (-text in "
            ".gitattributes)");
  }
  if (source.starts_with("version https://git-lfs")) {
    fail_as("it is a Git LFS pointer, and not the manifest itself", "Run `git lfs pull`");
  }
  if (is_reformatted(source)) {
    fail_as("checksum mismatch: the manifest was reformatted, as jq or an editor does, and its "
            "checksum covers its exact bytes",
            "Bring back the original file. `dscheckpoint repair` can take it from a copy, or from "
            "the spare that a save with parity has");
  }
}

void check_stamp(std::string_view source) {
  if (matches_stamp(source)) return;
  explain_text_tools(source);
  if (source.size() < manifest_stamp_bytes || !source.starts_with(manifest_opening) ||
      source.substr(manifest_stamp_bytes - 2, 2) != "\",") {
    malformed("it does not start as a dscheckpoint manifest does");
  }
  malformed("checksum mismatch: the manifest is damaged, truncated or was edited");
}

void check_readable(const json::Value& root) {
  if (root.at("format").string() != format_name) malformed("it is not a dscheckpoint manifest");
  const std::uint64_t found = root.at("version").whole();
  if (found != format_version) {
    refuse("it has format version {}, and this release reads version {}; upgrade dscheckpoint",
           found, format_version);
  }
  for (const json::Value& feature : root.at("requires").elements()) {
    constexpr std::array known{tiered_feature,      sealed_feature, in_place_feature,
                               small_files_feature, pruned_feature, index_feature};
    if (std::ranges::count(known, feature.string()) > 0) continue;
    refuse("it requires the feature {}, which this release lacks; upgrade dscheckpoint",
           quote(feature.string()));
  }
}

Manifest read_manifest(std::string_view source) {
  // The state can be far larger than the rest, and only its text is kept.
  std::optional<json::SplitDocument> split = json::split_off_member(source, "state");
  const json::Document document(split ? split->rest : source);
  const json::Value root = document.root();
  check_readable(root);
  const auto read_string = [](const json::Value& value) { return std::string(value.string()); };
  const auto state = root.find("state");
  const auto run = root.find("run");
  const auto spare = root.find("spare");
  const auto is_required = [&](std::string_view feature) {
    return std::ranges::count(root.at("requires").elements(), feature, &json::Value::string) > 0;
  };
  const bool has_index = is_required(index_feature);
  return {.id = read_string(root.at("id")),
          .created = read_string(root.at("created")),
          .writer = read_string(root.at("writer")),
          .metadata = read_metadata(root.at("metadata")),
          .shards = read_list(root.at("shards"), "the shard count", limits::max_shards, read_shard),
          .tensors = read_list(root.at("tensors"), "the tensor count", limits::max_tensors,
                               std::bind_front(read_tensor, has_index)),
          .files = read_list(root.at("files"), "the file count", limits::max_files, read_file),
          .directories =
              read_list(root.at("directories"), "the folder count", limits::max_files, read_string),
          .state = state && split ? std::move(split->member) : "",
          .run = run ? std::optional(read_run(*run)) : std::nullopt,
          .has_spare = spare && spare->boolean(),
          .in_place = is_required(in_place_feature),
          .index = has_index ? read_index(root.at("index")) : PieceIndex{}};
}

} // namespace

std::string stamp_manifest(std::string_view rest) {
  std::string out = stamp_of(rest);
  out += rest;
  return out;
}

bool matches_stamp(std::string_view source) {
  return source.size() >= manifest_stamp_bytes &&
         source.starts_with(stamp_of(source.substr(manifest_stamp_bytes)));
}

std::optional<std::string> undo_text_conversion(std::string_view source) {
  std::string original(without_byte_order_mark(source));
  std::erase(original, '\r');
  original.erase(original.find_last_not_of('\n') + 1);
  original += '\n';
  return matches_stamp(original) ? std::optional(std::move(original)) : std::nullopt;
}

bool looks_like_manifest(std::string_view head) {
  if (head.find(R"("format":"dscheckpoint")") != head.npos) return true;
  if (!head.starts_with(manifest_opening)) return false;
  constexpr std::string_view after_stamp = "\n\"format\":\"dscheckpoint\"";
  const bool cut_short =
      head.find('}') == head.npos &&
      after_stamp.starts_with(head.substr(std::min(head.size(), manifest_stamp_bytes)));
  return cut_short || head.find(R"("version":1,"requires":[)") != head.npos;
}

std::string encode_manifest(const Manifest& manifest) {
  json::Writer out;
  out.new_line().key("format").string(format_name).key("version").whole(format_version);
  out.key("requires").begin_array();
  if (std::ranges::any_of(manifest.shards, &ShardInfo::tiered)) out.string(tiered_feature);
  if (is_in_place(manifest)) {
    out.string(in_place_feature);
  } else if (std::ranges::any_of(manifest.files, &FileInfo::sealed)) {
    out.string(sealed_feature);
  }
  if (std::ranges::any_of(manifest.files, is_small)) out.string(small_files_feature);
  if (manifest.run && !manifest.run->pruned.empty()) out.string(pruned_feature);
  const bool has_index = !manifest.index.tilings.empty() || !manifest.index.segments.empty();
  if (has_index) out.string(index_feature);
  out.end_array();
  out.new_line().key("id").string(manifest.id).key("created").string(manifest.created);
  out.key("writer").string(manifest.writer);
  write_metadata(out.new_line(), manifest.metadata);
  write_list(out, "shards", manifest.shards, write_shard);
  write_list(out, "tensors", manifest.tensors, write_tensor);
  if (has_index) write_index(out.new_line().key("index"), manifest.index);
  write_list(out, "files", manifest.files, write_file);
  out.new_line().key("directories").strings(manifest.directories);
  if (manifest.has_spare) out.key("spare").boolean(true);
  if (manifest.run) write_run(out.new_line(), *manifest.run);
  if (!manifest.state.empty()) out.new_line().key("state").raw(manifest.state);
  // What could not be read back must not be written.
  check_limit("the number of JSON values", out.value_count() + manifest.state.size() / 2 + 8,
              limits::max_json_values);
  const std::string rest = out.end_object().take() + '\n';
  check_limit("the manifest's size", rest.size() + manifest_stamp_bytes,
              limits::max_manifest_bytes);
  return stamp_manifest(rest);
}

Manifest decode_manifest(std::string_view source, Coverage coverage) {
  check_stamp(source);
  Manifest manifest = read_manifest(source);
  // What would be a caller's mistake in a save is damage in a file.
  amending(
      [&] {
        check_contents(manifest, coverage);
        check_extents(manifest);
      },
      [](Fault& fault) { fault.kind = ErrorKind::damaged; });
  return manifest;
}

} // namespace dscheckpoint::format
