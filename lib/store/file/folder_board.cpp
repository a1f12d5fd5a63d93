#include "store/file/folder_board.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/names.hpp"
#include "store/file/clearing.hpp"
#include "store/file/heartbeat.hpp"
#include "store/file/rendezvous_folder.hpp"

#include <algorithm>
#include <set>

namespace dscheckpoint::store {
namespace {

class FolderBoard final : public NoteBoard {
  using Folder = RendezvousFolder;
  using Clock = std::chrono::steady_clock;

public:
  FolderBoard(aio::Context& context, const Place& directory, const Call& call)
      : context_(context), directory_(directory), call_(call),
        folder_(context, directory / format::rendezvous_name(call.job_id, call.serial)) {}

  [[nodiscard]] const Path& path() const override { return folder_.path(); }

  bool enter() override {
    constexpr unsigned most_tries = 8;
    for (unsigned tries = 1; !heartbeat_; ++tries) {
      try {
        directory_is_new_ = directory_is_new_ || !aio::status_if_present(context_, directory_);
        new_directories_.emplace(context_, directory_);
        aio::NewDirectories(context_, folder_.others()).keep();
        heartbeat_.emplace(context_, own_file(Folder::alive), call_.timeout);
      } catch (const aio::OsError& error) {
        if (error.cause() == aio::Cause::exists) return false;
        // The last to leave a call that failed removes the folders that it finds empty.
        if (error.cause() != aio::Cause::not_found || tries == most_tries) throw;
      }
    }
    return true;
  }

  void leave(const Departure& departure) override {
    if (departure.succeeded && new_directories_) new_directories_->keep();
    heartbeat_.reset();
    if (departure.last || sign_out(departure)) tidy_up(departure.succeeded);
  }

  void draft(const format::Note& note) override {
    aio::File file(context_, own_file(Folder::draft), aio::Access::create);
    file.write(0, bytes_of(format::encode_note(note)));
    file.close();
  }

  // Without having entered, it may be the draft of another process with this rank.
  void discard_draft() override {
    if (heartbeat_) aio::discard_file(context_, own_file(Folder::draft));
  }

  void post(Slot slot) override {
    aio::rename_checked(context_, own_file(Folder::draft), path_of(slot, call_.rank), false);
  }

  std::optional<Listing> list(unsigned round) override {
    std::vector<std::string> names = folder_.names_in(folder_.path());
    if (names.empty()) return std::nullopt;
    Listing listing;
    listing.note_words([&](Slot slot) { return std::ranges::binary_search(names, slot.word()); });
    if (call_.rank != 0 && std::ranges::binary_search(names, text("0{}", Folder::left)))
      listing.left = {0};
    names = children_.empty() ? std::vector<std::string>() : folder_.names_in(folder_.others());
    const std::string suffix = '.' + Slot{Slot::report, round}.word();
    for (const std::string& name : names) {
      if (const auto rank = rank_in(name, suffix)) listing.reported.push_back(*rank);
      const auto left = rank_in(name, Folder::left);
      if (left && call_.rank == 0) listing.left.push_back(*left);
    }
    add_unlisted_notes(listing, round);
    return listing;
  }

  std::optional<format::Note> read(Slot slot, std::uint32_t rank) override {
    const Path path = path_of(slot, rank);
    return aio::reopening([&]() -> std::optional<format::Note> {
      const auto file = aio::File::open_if_present(context_, path, aio::Access::read);
      if (!file) return std::nullopt;
      return parsing(path, "Check the storage, then try again", [&] {
        const std::uint64_t size = file->status().size_bytes;
        check_limit("its size", size, 2 * limits::max_manifest_bytes);
        return format::decode_note(file->read_text(0, size));
      });
    });
  }

  // Opening it makes an NFS client ask the server for its size.
  std::optional<std::uint64_t> heartbeat(std::uint32_t rank) override {
    return aio::reopening([&]() -> std::optional<std::uint64_t> {
      const auto file = aio::File::open_if_present(context_, folder_.file_of(rank, Folder::alive),
                                                   aio::Access::read);
      return file ? std::optional(file->status().size_bytes) : std::nullopt;
    });
  }

  bool others_have_left() override {
    const std::vector<std::string> names = folder_.names_in(folder_.others());
    const auto count = std::ranges::count_if(names, [&](const std::string& name) {
      return rank_in(name, Folder::left).value_or(call_.size) < call_.size;
    });
    return static_cast<std::uint64_t>(count) + 1 >= call_.size;
  }

private:
  [[nodiscard]] Path own_file(std::string_view suffix) const {
    return folder_.file_of(call_.rank, suffix);
  }

  [[nodiscard]] Path path_of(Slot slot, std::uint32_t rank) const {
    if (slot.kind == Slot::report) return folder_.file_of(rank, '.' + slot.word());
    return folder_.path() / slot.word();
  }

  // A mount may go on serving an old listing. Ranks that wait for each other's notes would then do
  // so for ever, as both have a heartbeat. So now and then the notes are also sought by name.
  void add_unlisted_notes(Listing& listing, unsigned round) {
    const bool is_due = Clock::now() >= next_search_;
    if (is_due) next_search_ = Clock::now() + search_interval();
    const auto exists = [&](Slot slot, std::uint32_t rank) {
      const Path path = path_of(slot, rank);
      if (is_due && aio::status_if_present(context_, path)) found_.insert(path);
      return found_.contains(path);
    };
    if (!is_due && found_.empty()) return;
    listing.note_words([&](Slot slot) { return exists(slot, 0); });
    const std::set<std::uint32_t> listed(listing.reported.begin(), listing.reported.end());
    for (const std::uint32_t rank : children_) {
      if (!listed.contains(rank) && exists({Slot::report, round}, rank)) {
        listing.reported.push_back(rank);
      }
    }
  }

  [[nodiscard]] Clock::duration search_interval() const {
    return Clock::duration(call_.timeout) / heartbeats_per_timeout;
  }

  void create_empty(const Path& path) {
    if (aio::status_if_present(context_, path)) return;
    if (const auto file = aio::File::open_if_present(context_, path, aio::Access::create)) {
      file->close();
    }
  }

  // Returns whether this rank was the last.
  bool sign_out(const Departure& departure) {
    for (const std::uint32_t rank : departure.given_up_on) {
      create_empty(folder_.file_of(rank, Folder::left));
    }
    if (directory_is_new_ && !departure.succeeded) {
      // Another rank may be creating it too, and a full disk must not keep this one from leaving.
      try {
        create_empty(folder_.path() / Folder::made);
      } catch (const Error&) {}
    }
    const Path left = own_file(Folder::left);
    const aio::Status renamed = aio::rename_path(context_, own_file(Folder::alive), left, true);
    if (renamed.cause != aio::Cause::not_found) aio::check(renamed, left);
    const std::vector<std::string> names = folder_.names_in(folder_.path());
    const std::string first_left = text("0{}", Folder::left);
    return names.empty() || (std::ranges::binary_search(names, first_left) && others_have_left());
  }

  void tidy_up(bool succeeded) {
    const bool directory_was_made =
        directory_is_new_ || aio::status_if_present(context_, folder_.path() / Folder::made);
    if (!succeeded) clear_dead(context_, directory_);
    folder_.remove();
    if (succeeded || !directory_was_made || aio::discard_directory(context_, directory_)) return;
    // Other ranks may have gone on to the next call, which then inherits the task.
    create_empty(directory_ / format::rendezvous_name(call_.job_id, call_.serial + 1) /
                 Folder::made);
  }

  aio::Context& context_;
  Place directory_;
  Call call_;
  std::vector<std::uint32_t> children_ = call_.children();
  Folder folder_;
  std::optional<aio::NewDirectories> new_directories_;
  bool directory_is_new_ = false;
  std::optional<Heartbeat> heartbeat_; // from entering to leaving
  Clock::time_point next_search_ = Clock::now() + search_interval();
  std::set<Path> found_; // the notes that a search has found
};

} // namespace

std::unique_ptr<NoteBoard> make_folder_board(aio::Context& context, const Place& directory,
                                             const Call& call) {
  return std::make_unique<FolderBoard>(context, directory, call);
}

} // namespace dscheckpoint::store
