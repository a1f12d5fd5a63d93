#include "app/command.hpp"
#include "app/json_fields.hpp"
#include "base/text.hpp"
#include "dscheckpoint/audit.hpp"

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

constexpr const char* inspect_details = R"(
PATH is a checkpoint, a torch, NumPy or safetensors file, the index of a sharded set, or a
folder of safetensors files. Without --digest no tensor is read; to check them, use verify.

The digest depends on the tensors' names, dtypes, shapes and bytes, and on nothing else.

Examples:
  dscheckpoint inspect gpt2.ckpt
  dscheckpoint inspect gpt2.ckpt --json | jq -r '.tensors[].name'
  dscheckpoint inspect --digest model.safetensors --json | jq -r .digest
)";

std::uint64_t shard_bytes(const Manifest& manifest) {
  std::uint64_t total = 0;
  for (const ShardInfo& shard : manifest.shards) total += shard.size_bytes;
  return total;
}

// Names come last in each row, as only they have no useful bound on their width.
void print_tensors(const Inspection& found, Report& report) {
  const Manifest& manifest = found.manifest;
  constexpr std::size_t widest_shape = 32;
  std::size_t dtype_width = 0;
  std::size_t shape_width = 0;
  for (const TensorInfo& tensor : manifest.tensors) {
    dtype_width = std::max(dtype_width, to_string(tensor.dtype).size());
    shape_width = std::clamp(shape_text(tensor.shape).size(), shape_width, widest_shape);
  }
  for (std::size_t i = 0; i < manifest.tensors.size(); ++i) {
    const TensorInfo& tensor = manifest.tensors[i];
    const std::string digest = found.digest.empty() ? "" : "  " + found.tensor_digests[i];
    const std::string alias =
        tensor.alias_of ? text(" (alias of {})", manifest.tensors[*tensor.alias_of].name) : "";
    report.line(text("{}  {:>10}  {:<{}}  {:<{}}  {}{}", digest,
                     human_size(byte_size(tensor.dtype, tensor.shape)), to_string(tensor.dtype),
                     dtype_width, shape_text(tensor.shape), shape_width, tensor.name, alias));
  }
}

std::string parity_text(const ShardInfo& shard) {
  if (!shard.parity) return {};
  return text(", parity of {} of {}", counted(shard.parity->rows, "row"),
              human_size(shard.parity->row_bytes));
}

void print(const Inspection& found, Report& report) {
  const Manifest& manifest = found.manifest;
  const bool ours = found.format == native_format;
  const auto heading = [&](std::size_t count, std::string_view noun) {
    report.line("");
    report.line(counted(count, noun));
  };
  if (ours) {
    report.line(text("id        {}", manifest.id));
    report.line(text("created   {} by {}", manifest.created, manifest.writer));
    report.line(text("size      {} stored as {}", human_size(content_bytes(manifest)),
                     human_size(shard_bytes(manifest))));
  } else {
    report.line(text("format    {}", found.format));
    report.line(text("size      {}", human_size(content_bytes(manifest))));
  }
  if (manifest.has_spare) report.line("manifest  has a spare copy");
  if (!found.digest.empty()) report.line(text("digest    {}", found.digest));
  if (!manifest.state.empty()) {
    report.line(text("state     {} of JSON, shown by --json", human_size(manifest.state.size())));
  }
  for (const auto& [key, value] : manifest.metadata) {
    report.line(text("meta      {}={}", key, value));
  }
  heading(manifest.tensors.size(), "tensor");
  print_tensors(found, report);
  if (!ours) return;
  heading(manifest.files.size(), "file");
  for (const FileInfo& file : manifest.files) {
    const std::string tensors = text(" ({})", counted(file.tensors.size(), "tensor"));
    report.line(text("  {:>10}  {}{}{}", human_size(file.size_bytes), file.path,
                     file.tensors.empty() ? "" : tensors, file.sealed ? ", sealed" : ""));
  }
  for (const std::string& path : manifest.directories) {
    report.line(text("  {:>10}  {}/", "empty", path));
  }
  heading(manifest.shards.size(), "shard");
  for (const ShardInfo& shard : manifest.shards) {
    report.line(text("  {:>10}  {} ({}{}{})", human_size(shard.size_bytes), shard.name,
                     counted(shard.block_count, "block"),
                     shard.sealed ? " in " + shard.sealed->path : "", parity_text(shard)));
  }
}

void write_shard(json::Writer& out, const ShardInfo& shard) {
  out.key("name").string(shard.name);
  out.key("size_bytes").whole(shard.size_bytes);
  out.key("block_count").whole(shard.block_count);
  out.key("parity");
  if (!shard.parity) return static_cast<void>(out.null());
  out.begin_object();
  out.key("rows").whole(shard.parity->rows);
  out.key("row_bytes").whole(shard.parity->row_bytes);
  out.end_object();
}

void add_fields(const Inspection& found, Report& report) {
  const Manifest& manifest = found.manifest;
  const auto field_or_null = [&](std::string key, const std::string& value) {
    json::Writer out;
    string_or_null(out, value);
    report.field(std::move(key), std::move(out));
  };
  report.field("format", found.format);
  field_or_null("id", manifest.id);
  field_or_null("created", manifest.created);
  field_or_null("writer", manifest.writer);
  field_or_null("digest", found.digest);
  report.field("spare_manifest", json::Writer().boolean(manifest.has_spare));
  report.field("content_bytes", content_bytes(manifest));
  report.field("shard_bytes", shard_bytes(manifest));
  json::Writer metadata;
  write_json(metadata, manifest.metadata);
  report.field("metadata", std::move(metadata));
  report.field(
      "tensors", objects(manifest.tensors, [&](json::Writer& out, const TensorInfo& tensor) {
        out.key("name").string(tensor.name);
        out.key("dtype").string(to_string(tensor.dtype));
        out.key("shape").wholes(tensor.shape);
        out.key("size_bytes").whole(byte_size(tensor.dtype, tensor.shape));
        out.key("alias_of");
        tensor.alias_of ? out.string(manifest.tensors[*tensor.alias_of].name) : out.null();
        out.key("digest");
        found.digest.empty() ? out.null()
                             : out.string(found.tensor_digests[&tensor - manifest.tensors.data()]);
      }));
  report.field("files", objects(manifest.files, [](json::Writer& out, const FileInfo& file) {
                 out.key("path").string(file.path);
                 out.key("size_bytes").whole(file.size_bytes);
                 out.key("tensor_count").whole(file.tensors.size());
                 out.key("sealed").boolean(file.sealed);
                 write_json(out.key("metadata"), file.metadata);
               }));
  report.field("directories", json::Writer().strings(manifest.directories));
  report.field("shards", objects(manifest.shards, write_shard));
  // Copied value by value, which escapes whatever in it a terminal would act on.
  const json::Document state(manifest.state.empty() ? "null" : manifest.state);
  report.field("state", json::Writer().copy(state.root()));
}

class Inspect final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("PATH", 1, 1);
    syntax.details = inspect_details;
    syntax.flag("--digest", "Read the tensors, and fingerprint each and all of them", digest_);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    report.field("path", operands[0]);
    const Inspection found = inspect(from_utf8(operands[0]), {io, digest_});
    stop_if_signalled();
    report.add_statistics(found.statistics);
    report.json ? add_fields(found, report) : print(found, report);
  }

private:
  bool digest_ = false;
};

} // namespace

std::unique_ptr<Command> inspect_command() { return std::make_unique<Inspect>(); }

} // namespace dscheckpoint::cli
