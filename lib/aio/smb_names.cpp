#include "aio/smb_names.hpp"

#include "aio/forwarding_os.hpp"
#include "aio/system.hpp"
#include "base/text.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>

namespace dscheckpoint::aio {
namespace {

// The name that a file gets just before its removal. Its second half is the complement of its
// first, so that nobody else's file has such a name.
std::string last_name_for(std::uint64_t number) {
  return text(".smb{:016x}{:016x}", number, ~number);
}

bool is_last_name(std::string_view name) {
  if (!name.starts_with(".smb") || name.size() != last_name_for(0).size()) return false;
  std::uint64_t number = 0;
  std::from_chars(name.data() + 4, name.data() + 20, number, 16);
  return name == last_name_for(number);
}

class SmbNames final : public ForwardingOs {
  using Inner = ForwardingOs;

public:
  SmbNames(std::shared_ptr<Os> inner, std::function<bool(const Path&)> is_on_smb)
      : ForwardingOs(std::move(inner)), is_on_smb_(std::move(is_on_smb)) {}

  using ForwardingOs::status;
  Status status(const Path& path, bool follow_link, FileStatus& out) override {
    return under_either_name(
        path, [&](const Path& name) { return Inner::status(name, follow_link, out); });
  }

  Status open(const Path& path, Access access, bool direct, Handle& out,
              Status& direct_status) override {
    const auto open = [&](const Path& name) {
      return Inner::open(name, access, direct, out, direct_status);
    };
    return access == Access::create ? open(path) : under_either_name(path, open);
  }

  Status permissions(const Path& path, Permissions& out) override {
    return under_either_name(path, [&](const Path& name) { return Inner::permissions(name, out); });
  }

  Status list(const Path& directory, std::vector<std::string>& names) override {
    const Status status = Inner::list(directory, names);
    // A kill, or another client's use of the file at that moment, has kept it from being removed.
    std::erase_if(names, [&](const std::string& name) {
      return is_last_name(name) && is_on_smb_(directory / name) &&
             Inner::remove(directory / name).ok();
    });
    const auto is_aside = [](const std::string& name) { return name.ends_with(aside_suffix); };
    const auto aside = std::ranges::find_if(names, is_aside);
    if (!status.ok() || aside == names.end() || !is_on_smb_(directory / from_utf8(*aside))) {
      return status;
    }
    for (std::string& name : names) {
      if (is_aside(name)) name.resize(name.size() - aside_suffix.size());
    }
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return status;
  }

  Status link(const Path& from, const Path& to) override {
    if (is_on_smb_(to) && is_file(aside_of(to))) return {Cause::exists, EEXIST, "link"};
    return under_either_name(from, [&](const Path& name) { return Inner::link(name, to); });
  }

  Status remove(const Path& path) override {
    if (!is_on_smb_(path)) return Inner::remove(path);
    Path name;
    const Status status = leave_one_name(path, name);
    return status.ok() ? Inner::remove(name) : status;
  }

  Status rename(const Path& from, const Path& to, bool replace) override {
    if (!is_on_smb_(to)) return Inner::rename(from, to, replace);
    Path source;
    if (const Status status = leave_one_name(from, source); !status.ok()) return status;
    FileStatus found;
    if (const Status status = Inner::status(source, false, found); !status.ok()) return status;
    if (found.type == FileType::directory) return Inner::rename(source, to, replace);
    return replace ? replace_file(source, to) : Status{Cause::unsupported, ENOTSUP, "rename"};
  }

private:
  static Path aside_of(Path path) { return path += aside_suffix; }

  // The own name is tried again, in case a replacement has ended between the first two tries.
  template <class Call> Status under_either_name(const Path& path, const Call& call) {
    const Status status = call(path);
    if (status.cause != Cause::not_found || !is_on_smb_(path)) return status;
    const Status second = call(aside_of(path));
    return second.ok() || second.cause == Cause::transient ? second : call(path);
  }

  bool is_file(const Path& path) {
    FileStatus found;
    return Inner::status(path, false, found).ok() && found.type != FileType::directory;
  }

  // Before a file leaves `path`, so that no older one then answers to that name. Sets `name` to
  // where the file lies.
  Status leave_one_name(const Path& path, Path& name) {
    name = path;
    if (!is_file(aside_of(path))) return {};
    if (is_file(path)) return remove_aside(path);
    name = aside_of(path);
    return {};
  }

  // An open file keeps its name when it is removed, so it first gets one that nobody will need.
  Status remove_aside(const Path& path) {
    std::uint64_t number = 0;
    fill_random(std::as_writable_bytes(std::span(&number, 1)));
    const Path last_name = path.parent_path() / last_name_for(number);
    Status status = Inner::rename(aside_of(path), last_name, false);
    if (status.ok()) status = Inner::remove(last_name);
    return status.cause == Cause::not_found ? Status{} : status;
  }

  // Only renames with RENAME_NOREPLACE, for which the client never deletes a file.
  Status replace_file(const Path& from, const Path& to) {
    const Path aside = aside_of(to);
    Status status;
    if (is_file(to)) {
      if (is_file(aside)) status = remove_aside(to);
      if (status.ok()) status = Inner::rename(to, aside, false);
      if (status.cause == Cause::not_found) status = {};
    }
    if (status.ok()) status = Inner::rename(from, to, false);
    if (status.ok()) {
      static_cast<void>(remove_aside(to)); // or else the next change of this name does
    } else if (!is_file(to)) {
      static_cast<void>(Inner::rename(aside, to, false)); // or else it answers from where it is
    }
    // Another process is replacing the file too, and may have moved it aside again already.
    if (status.cause == Cause::exists) status.cause = Cause::transient;
    return status;
  }

  std::function<bool(const Path&)> is_on_smb_;
};

} // namespace

std::shared_ptr<Os> with_smb_names(std::shared_ptr<Os> inner,
                                   std::function<bool(const Path&)> is_on_smb) {
  return std::make_shared<SmbNames>(std::move(inner), std::move(is_on_smb));
}

} // namespace dscheckpoint::aio
