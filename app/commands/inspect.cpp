#include "app/command.hpp"
#include "app/json_fields.hpp"
#include "base/text.hpp"
#include "dscheckpoint/reader.hpp"

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

constexpr const char* inspect_details = R"(
Reads and checks the manifest only. To check the data, use verify.

Examples:
  dscheckpoint inspect gpt2.ckpt
  dscheckpoint inspect gpt2.ckpt --json | jq -r '.tensors[].name'
)";

std::uint64_t shard_bytes(const Manifest& manifest) {
  std::uint64_t total = 0;
  for (const ShardInfo& shard : manifest.shards) total += shard.size_bytes;
  return total;
}

// Names come last in each row, as only they have no useful bound on their width.
void print_tensors(const Manifest& manifest, Report& report) {
  constexpr std::size_t widest_shape = 32;
  std::size_t dtype_width = 0;
  std::size_t shape_width = 0;
  for (const TensorInfo& tensor : manifest.tensors) {
    dtype_width = std::max(dtype_width, to_string(tensor.dtype).size());
    shape_width = std::clamp(shape_text(tensor.shape).size(), shape_width, widest_shape);
  }
  for (const TensorInfo& tensor : manifest.tensors) {
    const std::string alias =
        tensor.alias_of ? text(" (alias of {})", manifest.tensors[*tensor.alias_of].name) : "";
    report.line(text("  {:>10}  {:<{}}  {:<{}}  {}{}",
                     human_size(byte_size(tensor.dtype, tensor.shape)), to_string(tensor.dtype),
                     dtype_width, shape_text(tensor.shape), shape_width, tensor.name, alias));
  }
}

void print(const Manifest& manifest, Report& report) {
  const auto heading = [&](std::size_t count, std::string_view noun) {
    report.line("");
    report.line(counted(count, noun));
  };
  report.line(text("id        {}", manifest.id));
  report.line(text("created   {} by {}", manifest.created, manifest.writer));
  report.line(text("size      {} stored as {}", human_size(content_bytes(manifest)),
                   human_size(shard_bytes(manifest))));
  if (!manifest.state.empty()) {
    report.line(text("state     {} of JSON, shown by --json", human_size(manifest.state.size())));
  }
  for (const auto& [key, value] : manifest.metadata) {
    report.line(text("meta      {}={}", key, value));
  }
  heading(manifest.tensors.size(), "tensor");
  print_tensors(manifest, report);
  heading(manifest.files.size(), "file");
  for (const FileInfo& file : manifest.files) {
    const std::string tensors = text(" ({})", counted(file.tensors.size(), "tensor"));
    report.line(text("  {:>10}  {}{}", human_size(file.size_bytes), file.path,
                     file.tensors.empty() ? "" : tensors));
  }
  for (const std::string& path : manifest.directories) {
    report.line(text("  {:>10}  {}/", "empty", path));
  }
  heading(manifest.shards.size(), "shard");
  for (const ShardInfo& shard : manifest.shards) {
    report.line(text("  {:>10}  {} ({})", human_size(shard.size_bytes), shard.name,
                     counted(shard.block_count, "block")));
  }
}

template <class Item, class WriteMembers>
json::Writer objects(const std::vector<Item>& items, WriteMembers write_members) {
  json::Writer out;
  out.begin_array();
  for (const Item& item : items) {
    write_members(out.begin_object(), item);
    out.end_object();
  }
  out.end_array();
  return out;
}

void add_fields(const Manifest& manifest, Report& report) {
  report.field("id", manifest.id);
  report.field("created", manifest.created);
  report.field("writer", manifest.writer);
  report.field("content_bytes", content_bytes(manifest));
  report.field("shard_bytes", shard_bytes(manifest));
  json::Writer metadata;
  write_json(metadata, manifest.metadata);
  report.field("metadata", std::move(metadata));
  report.field("tensors",
               objects(manifest.tensors, [&](json::Writer& out, const TensorInfo& tensor) {
                 out.key("name").string(tensor.name);
                 out.key("dtype").string(to_string(tensor.dtype));
                 out.key("shape").wholes(tensor.shape);
                 out.key("size_bytes").whole(byte_size(tensor.dtype, tensor.shape));
                 out.key("alias_of");
                 tensor.alias_of ? out.string(manifest.tensors[*tensor.alias_of].name) : out.null();
               }));
  report.field("files", objects(manifest.files, [](json::Writer& out, const FileInfo& file) {
                 out.key("path").string(file.path);
                 out.key("size_bytes").whole(file.size_bytes);
                 out.key("tensor_count").whole(file.tensors.size());
                 write_json(out.key("metadata"), file.metadata);
               }));
  report.field("directories", json::Writer().strings(manifest.directories));
  report.field("shards", objects(manifest.shards, [](json::Writer& out, const ShardInfo& shard) {
                 out.key("name").string(shard.name);
                 out.key("size_bytes").whole(shard.size_bytes);
                 out.key("block_count").whole(shard.block_count);
               }));
  // Copied value by value, which escapes whatever in it a terminal would act on.
  const json::Document state(manifest.state.empty() ? "null" : manifest.state);
  report.field("state", json::Writer().copy(state.root()));
}

class Inspect final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("CKPT", 1, 1);
    syntax.details = inspect_details;
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    report.field("path", operands[0]);
    const Reader reader(from_utf8(operands[0]), io);
    stop_if_signalled();
    report.add_statistics(reader.statistics());
    report.json ? add_fields(reader.manifest(), report) : print(reader.manifest(), report);
  }
};

} // namespace

std::unique_ptr<Command> inspect_command() { return std::make_unique<Inspect>(); }

} // namespace dscheckpoint::cli
