#include "interop/hub/record.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "interop/cover/spellings.hpp"
#include "interop/foreign.hpp"
#include "interop/import/state_builder.hpp"

#include <sstream>

namespace dscheckpoint::interop::hub {
namespace {

constexpr std::size_t sha1_digits = 40;
constexpr std::size_t sha256_digits = 64;

bool is_hash(std::string_view name) {
  return (name.size() == sha1_digits || name.size() == sha256_digits) &&
         name.find_first_not_of("0123456789abcdef") == name.npos;
}

aio::Path normal(const aio::Path& path) {
  return aio::tidy_path(aio::absolute_path(path).lexically_normal());
}

// A folder above may be closed to this user, and then holds no record for them.
bool is_visible_folder(aio::Context& context, const aio::Path& path) {
  const auto status = status_if_visible(context, path);
  return status && status->type == aio::FileType::directory;
}

bool is_blob_folder(aio::Context& context, const aio::Path& folder) {
  return folder.filename() == "blobs" &&
         is_visible_folder(context, folder.parent_path() / "snapshots");
}

// Where the notes on the files of `folder` are.
std::optional<aio::Path> notes_of(aio::Context& context, const aio::Path& folder) {
  for (aio::Path root = folder; !aio::is_root(root); root = root.parent_path()) {
    const aio::Path notes = root / ".cache" / "huggingface" / "download";
    if (is_visible_folder(context, notes)) return notes / folder.lexically_relative(root);
  }
  return std::nullopt;
}

// A note has three lines: the commit, the hash, and the time of the download.
std::optional<Record> read_note(aio::Context& context, const aio::Path& file) {
  const std::optional<aio::Path> notes = notes_of(context, file.parent_path());
  if (!notes || to_utf8(file.filename()).size() > 240) return std::nullopt;
  const aio::Path note = (*notes / file.filename()).concat(".metadata");
  if (!aio::status_if_present(context, note)) return std::nullopt;
  std::istringstream lines(open_region(context, note).read_text(0, 1024));
  std::string commit;
  Record record;
  std::int64_t seconds = 0;
  if (!(lines >> commit >> record.hash >> seconds) || !is_hash(record.hash)) return std::nullopt;
  record.written_since = aio::path_status(context, file).modified_ns / 1'000'000'000 - 1 > seconds;
  return record;
}

} // namespace

std::optional<aio::Path> blob_behind(aio::Context& context, const aio::Path& link) {
  if (!is_local(link)) return std::nullopt;
  const auto status = aio::status_if_present(context, link, aio::Links::keep);
  if (!status || status->type != aio::FileType::link) return std::nullopt;
  const aio::Path blob = (link.parent_path() / aio::read_link(context, link)).lexically_normal();
  const bool is_blob =
      is_hash(to_utf8(blob.filename())) && blob.parent_path().filename() == "blobs";
  return is_blob ? std::optional(blob) : std::nullopt;
}

bool may_have_records(aio::Context& context, const aio::Path& folder) {
  if (!is_local(folder)) return false;
  const aio::Path path = normal(folder);
  return std::find(path.begin(), path.end(), "snapshots") != path.end() ||
         is_blob_folder(context, path) || notes_of(context, path);
}

std::optional<Record> find_record(aio::Context& context, const aio::Path& file) {
  if (!is_local(file)) return std::nullopt;
  const aio::Path path = normal(file);
  const std::optional<aio::Path> blob = blob_behind(context, file);
  const std::string name = to_utf8(blob.value_or(path).filename());
  std::optional<Record> record =
      is_hash(name) && (blob || is_blob_folder(context, path.parent_path()))
          ? Record{name}
          : read_note(context, path);
  // The Hub keeps larger files outside git, and then git's hash is that of a pointer to them.
  constexpr std::uint64_t most_git_bytes = 10 << 20;
  const bool is_pointers = record && record->hash.size() == sha1_digits &&
                           aio::path_status(context, file).size_bytes > most_git_bytes;
  return is_pointers ? std::nullopt : record;
}

std::optional<Fault> compare_record(aio::Context& context, const Record& record,
                                    std::uint64_t size_bytes,
                                    const std::function<void(const aio::HashInput&)>& feed) {
  if (!aio::has_sha()) {
    context.warn("this build lacks OpenSSL, and checks no recorded hash");
    return std::nullopt;
  }
  const bool is_gits = record.hash.size() == sha1_digits;
  const std::string found = hex_text(
      aio::sha_of(is_gits ? aio::Sha::sha1 : aio::Sha::sha256, [&](const aio::HashInput& add) {
        if (is_gits) add(bytes_of(text("blob {}", size_bytes) + '\0'));
        feed(add);
      }));
  if (found == record.hash) return std::nullopt;
  return Fault{
      .kind = ErrorKind::damaged,
      .cause =
          text("its {} is {}, and its download recorded {}{}", is_gits ? "git hash" : "SHA-256",
               found, record.hash, record.written_since ? "; it was written to since" : ""),
      .operation = "check",
      .advice = "Download it again (hf download --force-download). If you changed it on purpose, "
                "run `dscheckpoint seal --force` on its folder"};
}

void check_record(aio::Context& context, FileScan& scan, const Record& record,
                  ForeignReport& report) {
  const std::uint64_t size_bytes = scan.region().size_bytes;
  const auto feed = [&](const aio::HashInput& add) { scan.read_in_order(add); };
  if (auto fault = compare_record(context, record, size_bytes, feed)) {
    report.faults.push_back(std::move(*fault));
  }
  if (!aio::has_sha()) return;
  report.checksummed = true;
  report.bytes_checked = size_bytes;
}

} // namespace dscheckpoint::interop::hub
