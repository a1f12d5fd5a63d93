// The seam on Windows.
#include "aio/os/windows/win32_file.hpp"
#include "aio/os/windows/win32_queue.hpp"

#include <cstddef>
#include <cstring>

namespace dscheckpoint::aio {
namespace win32 {
namespace {

// Opens a file, a folder or a link itself.
constexpr DWORD any_entry = FILE_FLAG_BACKUP_SEMANTICS | FILE_FLAG_OPEN_REPARSE_POINT;

template <class Facts> Status ask(HANDLE handle, FILE_INFO_BY_HANDLE_CLASS subject, Facts& out) {
  return checked(::GetFileInformationByHandleEx(handle, subject, &out, sizeof out),
                 "GetFileInformationByHandleEx");
}

std::int64_t unix_nanoseconds(LARGE_INTEGER time) {
  constexpr std::uint64_t ticks_before_1970 = 116'444'736'000'000'000;
  // Unsigned, because a file's time can be set to anything and may wrap around here.
  return static_cast<std::int64_t>((static_cast<std::uint64_t>(time.QuadPart) - ticks_before_1970) *
                                   100U);
}

// ReFS needs the 128-bit ID to tell files apart, and FAT has only the older one.
Status identify(HANDLE handle, FileStatus& out) {
  if (FILE_ID_INFO id{}; ask(handle, FileIdInfo, id).ok()) {
    std::uint64_t halves[2];
    std::memcpy(halves, &id.FileId, sizeof halves);
    out.device = id.VolumeSerialNumber;
    out.inode = halves[0] ^ (halves[1] * 0x9E3779B97F4A7C15U);
    return {};
  }
  BY_HANDLE_FILE_INFORMATION old{};
  const Status status =
      checked(::GetFileInformationByHandle(handle, &old), "GetFileInformationByHandle");
  out.device = old.dwVolumeSerialNumber;
  out.inode = std::uint64_t{old.nFileIndexHigh} << 32U | old.nFileIndexLow;
  return status;
}

// With POSIX semantics, as on NTFS since Windows 10, it replaces a file that readers have open.
Status rename_handle(HANDLE handle, const std::wstring& to, bool replace) {
  // FILE_RENAME_INFO with its Flags, which older headers hide.
  struct Request {
    DWORD flags;
    HANDLE root;
    DWORD name_bytes;
    wchar_t name[1];
  };
  constexpr auto file_rename_info_ex = static_cast<FILE_INFO_BY_HANDLE_CLASS>(22);
  constexpr DWORD replace_if_exists = 1;
  constexpr DWORD posix_semantics = 2;
  const Request head{replace ? replace_if_exists | posix_semantics : 0, nullptr,
                     static_cast<DWORD>(to.size() * sizeof(wchar_t))};
  std::vector<std::byte> request(sizeof head + head.name_bytes);
  std::memcpy(request.data(), &head, offsetof(Request, name));
  std::memcpy(&request[offsetof(Request, name)], to.data(), head.name_bytes);
  return checked(::SetFileInformationByHandle(handle, file_rename_info_ex, request.data(),
                                              static_cast<DWORD>(request.size())),
                 "SetFileInformationByHandle");
}

bool has_attributes(const std::wstring& path, DWORD wanted) {
  const DWORD attributes = ::GetFileAttributesW(path.c_str());
  return attributes != INVALID_FILE_ATTRIBUTES && (attributes & wanted) == wanted;
}

class Win32Os final : public Os {
public:
  [[nodiscard]] Backend preferred_backend() const override { return Backend::iocp; }

  Status make_queue(Backend backend, unsigned depth, std::unique_ptr<Queue>& out) override {
    if (backend == Backend::threads) {
      out = make_thread_queue(*this, depth);
      return {};
    }
    if (backend != Backend::iocp) return status_of(ERROR_NOT_SUPPORTED, "select a backend");
    const std::lock_guard lock(mutex_);
    const Status status = port_ ? Status{} : make_port(port_);
    if (status.ok()) out = make_port_queue(port_, depth);
    return status;
  }

  Status open(const Path& path, Access access, bool direct, Handle& out,
              Status& direct_status) override {
    return OpenFile::open(path, access, direct, out, direct_status);
  }

  Status leave_direct(Handle handle) override { return OpenFile::of(handle).leave_direct(); }

  Completion transfer(const Operation& operation) override {
    return OpenFile::of(operation.handle).transfer(operation);
  }

  // Moving the end of a file that is not sparse takes its clusters.
  Status allocate(Handle handle, std::uint64_t size_bytes) override {
    return resize(handle, size_bytes);
  }

  Status resize(Handle handle, std::uint64_t size_bytes) override {
    FILE_END_OF_FILE_INFO end{};
    end.EndOfFile.QuadPart = static_cast<LONGLONG>(size_bytes);
    return checked(::SetFileInformationByHandle(OpenFile::of(handle).first(), FileEndOfFileInfo,
                                                &end, sizeof end),
                   "SetFileInformationByHandle");
  }

  Status advise(Handle handle, Advice advice, std::uint64_t /*offset*/,
                std::uint64_t /*size_bytes*/) override {
    if (advice == Advice::drop_cache) return OpenFile::of(handle).read_past_cache();
    return status_of(ERROR_NOT_SUPPORTED, "start writeback");
  }

  Status try_lock(Handle handle) override { return OpenFile::of(handle).try_lock(); }

  Status status(Handle handle, FileStatus& out) override {
    return handle_status(OpenFile::of(handle).first(), out);
  }

  Status sync(Handle handle) override { return OpenFile::of(handle).sync(); }

  Status close(Handle handle) override {
    return std::unique_ptr<OpenFile>(&OpenFile::of(handle))->close();
  }

  Status status(const Path& path, bool follow_link, FileStatus& out) override {
    Owned entry;
    const Status opened = open_path(path, FILE_READ_ATTRIBUTES, OPEN_EXISTING,
                                    follow_link ? FILE_FLAG_BACKUP_SEMANTICS : any_entry, entry);
    return opened.ok() ? handle_status(entry.get(), out) : opened;
  }

  Status volume_status(const Path& path, VolumeStatus& out) override {
    std::wstring folder = native_path(path);
    if (!has_attributes(folder, FILE_ATTRIBUTE_DIRECTORY)) folder.erase(folder.rfind(L'\\'));
    if (!folder.ends_with(L'\\')) folder += L'\\';
    ULARGE_INTEGER free_bytes{};
    const Status status =
        checked(::GetDiskFreeSpaceExW(folder.c_str(), &free_bytes, nullptr, nullptr),
                "GetDiskFreeSpaceExW");
    // A write past the part of a file that has been written is synchronous, and excludes others.
    if (status.ok()) out = {.free_bytes = free_bytes.QuadPart, .serial_writes = true};
    return status;
  }

  Status list(const Path& directory, std::vector<std::string>& names) override {
    names.clear();
    WIN32_FIND_DATAW entry;
    const std::wstring pattern = native_path(directory / "*");
    HANDLE first = ::FindFirstFileExW(pattern.c_str(), FindExInfoBasic, &entry,
                                      FindExSearchNameMatch, nullptr, 0);
    if (first == INVALID_HANDLE_VALUE) {
      const Status status = last_error("FindFirstFileExW");
      FileStatus found;
      const Status looked = this->status(directory, true, found);
      if (looked.cause == Cause::not_found) return looked;
      // An empty root has not even the entries "." and "..".
      const bool is_folder = looked.ok() && found.type == FileType::directory;
      return is_folder && status.code == ERROR_FILE_NOT_FOUND ? Status{} : status;
    }
    const std::unique_ptr<void, decltype(&::FindClose)> search(first, &::FindClose);
    do {
      const std::wstring_view name = entry.cFileName;
      if (name != L"." && name != L"..") names.push_back(narrow(name));
    } while (::FindNextFileW(first, &entry) != FALSE);
    return ::GetLastError() == ERROR_NO_MORE_FILES ? Status{} : last_error("FindNextFileW");
  }

  Status make_directory(const Path& path) override {
    return checked(::CreateDirectoryW(native_path(path).c_str(), nullptr), "CreateDirectoryW");
  }

  Status rename(const Path& from, const Path& to, bool replace) override {
    const std::wstring target = native_path(to);
    Owned source;
    Status status = open_path(from, DELETE, OPEN_EXISTING, any_entry, source);
    if (!status.ok()) return status;
    status = rename_handle(source.get(), target, replace);
    source = {};
    if (status.refused()) {
      const DWORD flags = MOVEFILE_WRITE_THROUGH | (replace ? MOVEFILE_REPLACE_EXISTING : 0);
      status =
          checked(::MoveFileExW(native_path(from).c_str(), target.c_str(), flags), "MoveFileExW");
    }
    if (status.code != ERROR_ACCESS_DENIED) return status;
    // We may move the source. So the target is open somewhere, or a file below the source is,
    // unless the target is something that no rename replaces.
    if (has_attributes(target, FILE_ATTRIBUTE_DIRECTORY)) {
      status.cause = Cause::exists;
    } else if (!has_attributes(target, FILE_ATTRIBUTE_READONLY)) {
      status.cause = Cause::transient;
    }
    return status;
  }

  Status link(const Path& from, const Path& to) override {
    // Links share permissions, and one to a file that we may not write could not be flushed.
    Owned source;
    const Status status = open_path(from, FILE_APPEND_DATA, OPEN_EXISTING, 0, source);
    if (status.cause == Cause::permission) return status;
    source = {};
    return checked(::CreateHardLinkW(native_path(to).c_str(), native_path(from).c_str(), nullptr),
                   "CreateHardLinkW");
  }

  // Windows resolves a whole chain of links and junctions at once.
  Status read_link(const Path& path, Path& out) override {
    Owned target;
    const Status opened =
        open_path(path, FILE_READ_ATTRIBUTES, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, target);
    if (!opened.ok()) return opened;
    constexpr DWORD longest_path = 32768;
    std::wstring name(longest_path, L'\0');
    const DWORD length = ::GetFinalPathNameByHandleW(target.get(), name.data(), longest_path, 0);
    if (length == 0) return last_error("GetFinalPathNameByHandleW");
    name.resize(length);
    out = name;
    return {};
  }

  Status remove(const Path& path) override {
    const std::wstring name = native_path(path);
    const Status status = checked(::DeleteFileW(name.c_str()), "DeleteFileW");
    if (status.code != ERROR_ACCESS_DENIED) return status;
    FileStatus found;
    if (const Status looked = this->status(path, false, found); !looked.ok()) return looked;
    if (has_attributes(name, FILE_ATTRIBUTE_DIRECTORY)) {
      return found.type == FileType::link ? remove_directory(path) : status;
    }
    if (!has_attributes(name, FILE_ATTRIBUTE_READONLY) ||
        ::SetFileAttributesW(name.c_str(), FILE_ATTRIBUTE_NORMAL) == FALSE) {
      return status;
    }
    return checked(::DeleteFileW(name.c_str()), "DeleteFileW");
  }

  Status remove_directory(const Path& path) override {
    return checked(::RemoveDirectoryW(native_path(path).c_str()), "RemoveDirectoryW");
  }

  // A flush needs the right to add either files or folders. In C:\ most users have only the second.
  Status sync_directory(const Path& path) override {
    Owned folder;
    const auto open_for = [&](DWORD right) {
      return open_path(path, right, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, folder);
    };
    Status status = open_for(FILE_ADD_FILE);
    if (status.cause == Cause::permission) status = open_for(FILE_ADD_SUBDIRECTORY);
    if (!status.ok()) return status;
    status = checked(::FlushFileBuffers(folder.get()), "FlushFileBuffers");
    const Status closed = folder.close();
    return status.ok() ? closed : status;
  }

  // A virus scanner can hold a new file for seconds.
  void pause(std::chrono::milliseconds duration) override { Os::pause(4 * duration); }

private:
  std::mutex mutex_;
  std::shared_ptr<Port> port_;
};

} // namespace

Status handle_status(HANDLE handle, FileStatus& out) {
  out = {};
  if (::GetFileType(handle) != FILE_TYPE_DISK) return {};
  FILE_BASIC_INFO basic{};
  FILE_STANDARD_INFO standard{};
  FILE_ATTRIBUTE_TAG_INFO reparse{};
  Status status = ask(handle, FileBasicInfo, basic);
  if (status.ok()) status = ask(handle, FileStandardInfo, standard);
  if (status.ok() && (basic.FileAttributes & FILE_ATTRIBUTE_REPARSE_POINT) != 0) {
    status = ask(handle, FileAttributeTagInfo, reparse);
  }
  if (!status.ok()) return status;
  out.type = standard.Directory != FALSE ? FileType::directory : FileType::regular;
  // Symbolic links and junctions. Other reparse points, such as OneDrive's, are the file itself.
  if (IsReparseTagNameSurrogate(reparse.ReparseTag) != 0) out.type = FileType::link;
  out.size_bytes = static_cast<std::uint64_t>(standard.EndOfFile.QuadPart);
  out.modified_ns = unix_nanoseconds(basic.LastWriteTime);
  out.changed_ns = unix_nanoseconds(basic.ChangeTime);
  return identify(handle, out);
}

} // namespace win32

std::shared_ptr<Os> native_os() { return std::make_shared<win32::Win32Os>(); }

} // namespace dscheckpoint::aio
