#include "app/command.hpp"
#include "app/folding.hpp"
#include "app/json_fields.hpp"
#include "base/failure.hpp"
#include "checkpoint/read/pattern_set.hpp"
#include "dscheckpoint/audit.hpp"

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

constexpr const char* inspect_details = R"(
PATH is a checkpoint; a torch, NumPy, GGUF or safetensors file; the index of a sharded set;
or a folder of safetensors files or of torch.distributed.checkpoint. Without --digest no
tensor is read; to check them, use verify. Long lists are folded unless you give --all.

The digest depends on the tensors' names, dtypes, shapes and bytes, and on nothing else.

Examples:
  dscheckpoint inspect gpt2.ckpt
  dscheckpoint inspect step-900 --only 'model.layers.0.*' --all
  dscheckpoint inspect gpt2.ckpt --json | jq -r '.tensors[].name'
  dscheckpoint inspect --digest model.safetensors --json | jq -r .digest
)";

using Tensors = std::vector<const TensorInfo*>;

std::uint64_t shard_bytes(const Manifest& manifest) {
  std::uint64_t total = 0;
  for (const ShardInfo& shard : manifest.shards) total += shard.size_bytes;
  return total;
}

// Names come last in each row, as only they have no useful bound on their width.
std::vector<std::string> tensor_rows(const Inspection& found, const Tensors& tensors) {
  const std::vector<TensorInfo>& all = found.manifest.tensors;
  constexpr std::size_t widest_shape = 32;
  std::size_t dtype_width = 0;
  std::size_t shape_width = 0;
  for (const TensorInfo* tensor : tensors) {
    dtype_width = std::max(dtype_width, to_string(tensor->dtype).size());
    shape_width = std::clamp(shape_text(tensor->shape).size(), shape_width, widest_shape);
  }
  std::vector<std::string> rows;
  for (const TensorInfo* tensor : tensors) {
    const std::string digest =
        found.digest.empty() ? "" : "  " + found.tensor_digests[tensor - all.data()];
    const std::string alias =
        tensor->alias_of ? text(" (alias of {})", all[*tensor->alias_of].name) : "";
    rows.push_back(text("{}  {:>10}  {:<{}}  {:<{}}  {}{}", digest,
                        human_size(byte_size(tensor->dtype, tensor->shape)),
                        to_string(tensor->dtype), dtype_width, shape_text(tensor->shape),
                        shape_width, tensor->name, alias));
  }
  return rows;
}

std::string parity_text(const ShardInfo& shard) {
  if (shard.xor_parity)
    return text(", the XOR of {}", counted(shard.xor_parity->covers.size(), "shard"));
  if (!shard.parity) return {};
  return text(", parity of {} of {}", counted(shard.parity->rows, "row"),
              human_size(shard.parity->row_bytes));
}

std::vector<std::string> file_rows(const Manifest& manifest) {
  std::vector<std::string> rows;
  for (const FileInfo& file : manifest.files) {
    const std::string tensors = text(" ({})", counted(file.tensors.size(), "tensor"));
    rows.push_back(text("  {:>10}  {}{}{}", human_size(file.size_bytes), file.path,
                        file.tensors.empty() ? "" : tensors, file.sealed ? ", sealed" : ""));
  }
  for (const std::string& path : manifest.directories)
    rows.push_back(text("  {:>10}  {}/", "empty", path));
  return rows;
}

std::vector<std::string> shard_rows(const Manifest& manifest) {
  std::vector<std::string> rows;
  rows.reserve(manifest.shards.size());
  for (const ShardInfo& shard : manifest.shards) {
    rows.push_back(text("  {:>10}  {} ({}{}{})", human_size(shard.size_bytes), shard.name,
                        counted(shard.block_count, "block"),
                        shard.sealed ? " in " + shard.sealed->path : "", parity_text(shard)));
  }
  return rows;
}

class Summary {
public:
  Summary(const Inspection& found, bool all, Report& report)
      : found_(found), manifest_(found.manifest), all_(all), report_(report) {}

  void print(const Tensors& tensors) {
    constexpr std::size_t few_tensors = 12;
    print_facts();
    const bool folds = !all_ && found_.digest.empty() && tensors.size() > few_tensors;
    heading(tensors.size(), "tensor");
    folds ? list(tensor_tree(tensors), 60) : list(tensor_rows(found_, tensors), SIZE_MAX);
    if (tensors.size() > few_tensors) list(dtype_totals(tensors), SIZE_MAX);
    if (!found_.values.empty()) heading(found_.values.size(), "value");
    if (!all_) list(folded_values(found_.values), 14);
    for (std::size_t i = 0; all_ && i < found_.values.size(); ++i) {
      report_.line(text("  {} = {}", found_.values[i].name, found_.values[i].text));
    }
    if (found_.format != native_format) return;
    if (!manifest_.files.empty() || !manifest_.directories.empty())
      heading(manifest_.files.size(), "file");
    list(file_rows(manifest_), 12);
    heading(manifest_.shards.size(), "shard");
    list(shard_rows(manifest_), 3);
  }

private:
  void heading(std::size_t count, std::string_view noun) {
    report_.line("");
    report_.line(counted(count, noun));
  }

  void list(const std::vector<std::string>& rows, std::size_t most) {
    const std::size_t shown =
        all_ || rows.size() - 1 <= most ? rows.size() : std::min(most, rows.size());
    for (const std::string& row : std::span(rows).first(shown)) report_.line(row);
    if (shown < rows.size())
      report_.line(text("  ... and {} more, which --all shows", rows.size() - shown));
  }

  void print_facts() {
    if (found_.format == native_format) {
      report_.line(text("id        {}", manifest_.id));
      report_.line(text("created   {} by {}", manifest_.created, manifest_.writer));
      report_.line(text("size      {} stored as {}", human_size(content_bytes(manifest_)),
                        human_size(shard_bytes(manifest_))));
    } else {
      report_.line(text("format    {}", found_.format));
      report_.line(text("size      {}", human_size(content_bytes(manifest_))));
    }
    if (manifest_.has_spare) report_.line("manifest  has a spare copy");
    if (!found_.digest.empty()) report_.line(text("digest    {}", found_.digest));
    std::vector<std::string> notes;
    for (const auto& [key, value] : manifest_.metadata)
      notes.push_back(text("meta      {}={}", key, value));
    list(notes, 12);
  }

  const Inspection& found_;
  const Manifest& manifest_;
  bool all_;
  Report& report_;
};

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

void add_fields(const Inspection& found, const Tensors& tensors, Report& report) {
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
  report.field("tensors", objects(tensors, [&](json::Writer& out, const TensorInfo* chosen) {
                 const TensorInfo& tensor = *chosen;
                 out.key("name").string(tensor.name);
                 out.key("dtype").string(to_string(tensor.dtype));
                 out.key("shape").wholes(tensor.shape);
                 out.key("size_bytes").whole(byte_size(tensor.dtype, tensor.shape));
                 out.key("alias_of");
                 tensor.alias_of ? out.string(manifest.tensors[*tensor.alias_of].name) : out.null();
                 out.key("digest");
                 found.digest.empty()
                     ? out.null()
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
    syntax.value("--only", "GLOB", "Show only these tensors and values; may be repeated",
                 [this](const std::string& glob) { only_.push_back(glob); });
    syntax.flag("--all", "List every tensor, value, file and shard", all_);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    report.field("path", operands[0]);
    Inspection found =
        inspect(from_utf8(operands[0]), {io, digest_, !report.json || !only_.empty()});
    stop_if_signalled();
    report.add_statistics(found.statistics);
    checkpoint::PatternSet wanted(only_);
    const auto is_wanted = [&](const std::string& name) {
      return wanted.empty() || wanted.match(name);
    };
    Tensors tensors;
    for (const TensorInfo& tensor : found.manifest.tensors) {
      if (is_wanted(tensor.name)) tensors.push_back(&tensor);
    }
    std::erase_if(found.values, [&](const PlainValue& value) { return !is_wanted(value.name); });
    if (const auto unused = wanted.first_unmatched())
      refuse("the pattern {} matches no tensor or value", quote(*unused));
    report.json ? add_fields(found, tensors, report) : Summary(found, all_, report).print(tensors);
  }

private:
  bool digest_ = false;
  bool all_ = false;
  std::vector<std::string> only_;
};

} // namespace

std::unique_ptr<Command> inspect_command() { return std::make_unique<Inspect>(); }

} // namespace dscheckpoint::cli
