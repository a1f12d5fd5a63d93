#include "app/command.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/files.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* save_details = R"(
SRC is a safetensors file, the index of a sharded set, a folder or any other file.
A torch, .npz or .npy file that is named as SRC is converted to tensors and state.
A checkpoint in SRC is verified and then stored as plain files. It is not copied.
CKPT is the checkpoint's directory, which is created.

Examples:
  dscheckpoint save models/gpt2 gpt2.ckpt
  dscheckpoint save model.safetensors.index.json llama.ckpt --shard-size 2G
  dscheckpoint save model.safetensors config.json latest --overwrite --meta step=900
  dscheckpoint save checkpoint.pt converted --parity 2%
)";

class Save final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("SRC... CKPT", 2, Syntax::any_number);
    syntax.details = save_details;
    syntax.flag("--overwrite", "Replace the checkpoint at CKPT, atomically", options_.overwrite);
    syntax.value("--compress", "MODE", "auto (the default), none or zstd",
                 [this](const std::string& name) { choose_compression(name); });
    syntax.value("--base", "CKPT", "Link the unchanged shards of this earlier checkpoint",
                 [this](const std::string& path) { options_.base = from_utf8(path); });
    syntax.share("--parity", "Add this much parity for repair, such as 2%",
                 [this](double share) { options_.parity = share; });
    syntax.flag("--skip-unknown", "Of a pickled class that is not known, keep only its tensors",
                options_.skip_unknown);
    syntax.flag("--verify", "Read everything back before the commit", options_.verify);
    syntax.value("--meta", "KEY=VALUE", "Store a note; may be repeated",
                 [this](const std::string& pair) { add_metadata(pair); });
    syntax.size("--shard-size", "Content in one shard file (4G)", options_.shard_size_bytes);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    const std::string& checkpoint = operands.back();
    report.field("path", checkpoint);
    options_.io = io;
    const SaveResult result =
        save_files(expand_paths(std::span(operands).first(operands.size() - 1)),
                   from_utf8(checkpoint), options_, metadata_);
    report.add_statistics(result.statistics);
    report.field("id", result.id);
    report.field("tensor_count", result.tensor_count);
    report.field("file_count", result.file_count);
    report.field("shard_count", result.shard_count);
    report.field("content_bytes", result.content_bytes);
    report.field("stored_bytes", result.stored_bytes);
    report.field("reused_bytes", result.reused_bytes);
    const std::string reused = result.reused_bytes == 0
                                   ? ""
                                   : text(" ({} from the base)", human_size(result.reused_bytes));
    report.line(text("saved {}{}: {}, {}, {} stored as {}{} in {}, {}",
                     options_.verify ? "and verified " : "", checkpoint,
                     counted(result.tensor_count, "tensor"), counted(result.file_count, "file"),
                     human_size(result.content_bytes), human_size(result.stored_bytes), reused,
                     counted(result.shard_count, "shard"), report.timing(result.content_bytes)));
  }

private:
  void choose_compression(const std::string& name) {
    const std::optional<Compression> compression = parse_compression(name);
    if (!compression) refuse("{} is not one of auto, none, zstd", quote(name));
    options_.compression = *compression;
  }

  void add_metadata(const std::string& pair) {
    const std::size_t equals = pair.find('=');
    if (equals == 0 || equals == std::string::npos) refuse("{} is not KEY=VALUE", quote(pair));
    const std::string key = pair.substr(0, equals);
    if (!metadata_.emplace(key, pair.substr(equals + 1)).second) {
      refuse("the key {} is given twice", quote(key));
    }
  }

  SaveOptions options_;
  Metadata metadata_;
};

} // namespace

std::unique_ptr<Command> save_command() { return std::make_unique<Save>(); }

} // namespace dscheckpoint::cli
