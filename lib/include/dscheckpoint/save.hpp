// Writing a checkpoint.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/manifest.hpp"
#include "dscheckpoint/options.hpp"

#include <filesystem>
#include <span>

namespace dscheckpoint {

class Group;

// Bytes that are not one range of memory: a file, a strided view, a device.
class Source {
public:
  virtual ~Source() = default;
  // Fills all of `out` or throws. Called from several threads at once, in any order.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) const = 0;
  // Called after the last read and before the commit. Throws if the bytes changed meanwhile.
  virtual void check_unchanged() const {}
};

// Bytes to save. Memory is borrowed: it must stay valid and unchanged until the save returns.
class Data {
public:
  Data() = default;
  Data(const void* memory, std::uint64_t size_bytes)
      : memory_(static_cast<const std::byte*>(memory)), size_bytes_(size_bytes) {}
  Data(std::shared_ptr<const Source> source, std::uint64_t offset, std::uint64_t size_bytes)
      : source_(std::move(source)), offset_(offset), size_bytes_(size_bytes) {}

  // A view whose element i is at first + sum(i[d] * strides_bytes[d]), saved in row-major order.
  // Strides may be zero or negative. It may take 16 GiB plus 64 times the memory that it views.
  static Data strided(const void* first, std::size_t element_bytes, const Shape& shape,
                      const std::vector<std::int64_t>& strides_bytes);

  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] const std::byte* memory() const { return memory_; } // null with a source
  [[nodiscard]] const Source* source() const { return source_.get(); }
  [[nodiscard]] std::uint64_t source_offset() const { return offset_; }
  [[nodiscard]] Data slice(std::uint64_t offset, std::uint64_t size_bytes) const;
  void read(std::uint64_t offset, std::span<std::byte> out) const;

private:
  const std::byte* memory_ = nullptr;
  std::shared_ptr<const Source> source_;
  std::uint64_t offset_ = 0;
  std::uint64_t size_bytes_ = 0;
};

// Says that `holders` ranks of a group give the same bytes, and which of them this rank is. They
// share the writing, and the save fails if any of their bytes differ.
struct Replica {
  std::uint32_t index = 0;
  std::uint32_t holders = 1;
};

struct TensorData {
  std::string name; // any UTF-8
  DType dtype = DType::u8;
  Shape shape;
  Data data;
  // With a box, `data` is only that piece. The entries of one name, those of all ranks in a group,
  // must tile the tensor exactly.
  std::optional<Box> box = std::nullopt;
  std::optional<Replica> replica = std::nullopt;
};

// A second name for a tensor, as with tied weights. It takes no space.
struct Alias {
  std::string name;
  std::string target;
};

struct FileData {
  std::string path; // relative, with '/' between its parts
  Data data;
  std::vector<std::string> tensors = {}; // their bytes follow `data` in the file
  Metadata metadata = {};
  // Writes it to `path` in the checkpoint's folder, uncompressed, for other programs to open. It is
  // checked, committed and deleted with the rest. Its tensors are stored there and nowhere else, so
  // each must be whole, and in no other sealed file.
  bool sealed = false;
};

struct Contents {
  std::vector<TensorData> tensors;
  std::vector<Alias> aliases;
  std::vector<FileData> files;
  std::vector<std::string> directories;
  Metadata metadata;
  // Any JSON text, or empty. The ranks of a group must give the same, except that an object under
  // the key "union" takes the members of all of them, as the metadata does.
  std::string state;
  // The files that the contents come from. The checkpoint is readable by no more people than these.
  std::vector<std::filesystem::path> origins;

  // Adds a tensor that is the whole of a vector, array or span. The values are borrowed.
  template <class Range> void add(std::string name, DType dtype, Shape shape, Range& values) {
    const auto bytes = std::as_bytes(std::span(values));
    tensors.push_back({std::move(name), dtype, std::move(shape), {bytes.data(), bytes.size()}});
  }
};

enum class Compression {
  automatic, // a fast code for bf16 and fp32, and zstd for the rest while storage is the bottleneck
  none,
  zstd, // compress every block that shrinks by a page or more
};

std::optional<Compression> parse_compression(std::string_view name);

struct SaveOptions {
  IoOptions io;
  bool overwrite = false;
  bool verify = false; // read everything back from storage before the commit
  Compression compression = Compression::automatic;
  std::uint64_t shard_size_bytes = std::uint64_t{4} << 30; // of content, before compression
  // An earlier checkpoint whose shards are checked and hard-linked where they hold the same blocks.
  // The new checkpoint is whole by itself. A base that cannot be used is a warning.
  std::filesystem::path base;
  // Reed-Solomon parity as a share of the content, such as 0.02, and a spare manifest: what
  // repair() rebuilds from. 0 for none.
  double parity = 0;
  // Makes it one rank's part of a save that the whole group makes. Rank 0's `overwrite` counts, and
  // the result describes the whole on every rank, but for its statistics.
  std::shared_ptr<Group> group;
  // For save_files(): of a pickled class that is not known, keeps only its name and its tensors.
  bool skip_unknown = false;
  std::optional<RunRecord> run; // for the manifest; a Manager sets it, and rank 0's counts
};

struct SaveResult {
  std::string id;
  std::uint64_t tensor_count = 0;
  std::uint64_t file_count = 0;
  std::uint64_t shard_count = 0;
  std::uint64_t content_bytes = 0;
  std::uint64_t stored_bytes = 0; // shards and manifest
  std::uint64_t reused_bytes = 0; // the part of stored_bytes that was linked from the base
  Statistics statistics;
  double seconds = 0; // from the call until the checkpoint was durable
};

// Writes `contents` as a checkpoint in the directory `path`, creating it and its parents.
// A return means that every byte is written, synced and committed. After an exception, a kill or
// a power cut, `path` holds its previous checkpoint or the new one, whole.
SaveResult save(const Contents& contents, const std::filesystem::path& path,
                const SaveOptions& options = {});

} // namespace dscheckpoint
