#include "store/file/file_store.hpp"

#include "base/failure.hpp"
#include "store/file/clearing.hpp"
#include "store/file/file_object.hpp"
#include "store/file/file_transaction.hpp"
#include "store/file/folder_board.hpp"
#include "store/file/garbage.hpp"
#include "store/file/publishing.hpp"

namespace dscheckpoint::store {
namespace {

class FileStore final : public Store {
public:
  FileStore(aio::Context& context, Place directory)
      : context_(context), directory_(std::move(directory)) {}

  Presence presence() override {
    const auto entry = aio::status_if_present(context_, directory_, aio::Links::keep);
    if (!entry) return Presence::absent;
    const bool linked = entry->type == aio::FileType::link;
    const auto target = linked ? aio::status_if_present(context_, directory_) : entry;
    if (!target) return Presence::dangling;
    if (target->type != aio::FileType::directory) return Presence::other;
    return linked ? Presence::linked : Presence::present;
  }

  void check_present() override {
    if (aio::path_status(context_, directory_).type == aio::FileType::directory) return;
    throw Error(Fault{.cause = "it is a file, and a checkpoint is a directory",
                      .operation = "open",
                      .path = to_utf8(directory_),
                      .advice = "Name the directory that holds manifest.json"});
  }

  std::vector<std::string> list() override { return aio::list_directory(context_, directory_); }

  std::optional<ObjectStatus> status(std::string_view name) override {
    const auto found = aio::status_if_present(context_, path_of(name));
    return found ? std::optional(status_of_file(*found)) : std::nullopt;
  }

  std::shared_ptr<Object> open(std::string_view name, ReadHints hints) override {
    return open_file(context_, path_of(name), hints);
  }

  std::unique_ptr<Channel> make_channel(unsigned depth, std::size_t buffer_bytes) override {
    return make_file_channel(context_, depth, buffer_bytes);
  }

  std::shared_ptr<ObjectWriter> create(std::string_view name, WriteHints hints) override {
    return create_file(context_, path_of(name), std::move(hints),
                       aio::volume_status(context_, directory_));
  }

  void promote(std::string_view draft, std::string_view name, bool replace) override {
    aio::rename_checked(context_, path_of(draft), path_of(name), replace);
  }

  void remove(std::string_view name) override { aio::discard_file(context_, path_of(name)); }

  void persist() override { aio::sync_directory(context_, directory_); }

  void with_place(const std::function<void()>& work) override {
    aio::NewDirectories made(context_, directory_);
    work();
    made.keep();
  }

private:
  [[nodiscard]] Path path_of(std::string_view name) const { return directory_ / from_utf8(name); }

  aio::Context& context_;
  Place directory_;
};

class FileCommits final : public Commits {
public:
  FileCommits(aio::Context& context, Place directory)
      : context_(context), directory_(std::move(directory)) {}

  std::unique_ptr<Transaction> begin(const Call& call, bool overwrite) override {
    return std::make_unique<FileTransaction>(context_, directory_, call, overwrite);
  }

  std::unique_ptr<Transaction> join(const Call& call, std::string id) override {
    return std::make_unique<FileTransaction>(context_, directory_, call, std::move(id));
  }

  // A hard link to a symbolic link would leave the clone depending on whatever that names.
  void check_clonable(std::string_view name) override {
    const auto found =
        aio::status_if_present(context_, directory_ / from_utf8(name), aio::Links::keep);
    if (found && found->type == aio::FileType::link) {
      refuse("{} is a symbolic link", to_utf8(directory_ / from_utf8(name)));
    }
  }

  std::unique_ptr<NoteBoard> make_board(const Call& call) override {
    return make_folder_board(context_, directory_, call);
  }

  void publish(const Manifest& committed) override {
    publish_files(context_, directory_, committed);
    aio::NewDirectories(context_, directory_).sync_parents();
  }

  std::vector<SaveTrace> saves() override {
    std::vector<SaveTrace> traces;
    for (const auto& [id, files] : list_own_saves(context_, directory_)) {
      // A save's marker goes last, so shards without one have been committed.
      traces.push_back({.id = id,
                        .running = is_running(context_, directory_, id, files),
                        .committed = !files.pending && !files.dead && !files.shards.empty(),
                        .version = text("{} {} {}", files.starting, files.pending, files.dead)});
    }
    return traces;
  }

  void delete_checkpoint() override { delete_from_folder(context_, directory_); }

  void collect_saves(Collection& collection) override {
    collect_folder(context_, directory_, collection);
  }

  void clear_undone() override { clear_dead(context_, directory_); }

  void collect_leftover(std::string_view name, Collection& collection) override {
    store::collect_leftover(context_, directory_ / from_utf8(name), collection);
  }

private:
  aio::Context& context_;
  Place directory_;
};

} // namespace

std::unique_ptr<Store> open_file_store(aio::Context& context, const Place& folder) {
  return std::make_unique<FileStore>(context, folder);
}

std::unique_ptr<Commits> open_file_commits(aio::Context& context, const Place& folder) {
  return std::make_unique<FileCommits>(context, folder);
}

} // namespace dscheckpoint::store
