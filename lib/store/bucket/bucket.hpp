// What an object storage service must offer. The rest of this folder builds the commit protocol on
// it, so that every service gets the same guarantees. S3 is one driver, and obstore another.
#pragma once

#include "store/object.hpp"
#include "store/server_habits.hpp"

#include <atomic>

namespace dscheckpoint::store::bucket {

using Clock = std::chrono::steady_clock;

// An object's facts, and its first bytes.
struct Head {
  std::uint64_t size_bytes = 0;
  std::string etag;           // identifies this version of the object
  std::chrono::seconds age{}; // by the server's clock, where the driver can read that
  std::string start;
};

struct Entry {
  std::string name;
  bool is_folder = false; // the name is a prefix of other keys, without the final slash
  std::uint64_t size_bytes = 0;
  std::chrono::seconds age{};
};

enum class Listing {
  shallow, // objects, and folders in place of the objects inside them
  deep,    // all objects
  any,     // at least one object, unless there is none
};

// What a put requires of its key. No value means nothing, an empty ETag that the key is free, and
// any other ETag that the key holds that version.
using Condition = std::optional<std::string>;

// When a request is given up.
struct Patience {
  enum class Kind {
    usual,    // when the operation is cancelled
    steady,   // only when its attempts are used up, as for a commit
    clearing, // soon, and at once if the server has stopped answering: the work has failed already
  };
  Kind kind = Kind::usual;
  const std::atomic<bool>* stop = nullptr; // for a thread of ours; nothing else then stops it
};

// The DSCHECKPOINT_S3_ variables, which apply to every service.
struct Settings {
  Settings(); // reads them, and refuses a wrong value

  std::chrono::milliseconds stall_timeout;
  std::chrono::milliseconds lease; // a save that is silent for this long counts as abandoned
  bool single_writer;              // conditions are checked here, and not by the server
};

std::string variable(const char* name); // empty if it is not set
// Parses the value of the setting `name`. Returns `usual` if `spelling` is empty.
double positive_setting(std::string_view name, const std::string& spelling, double usual);

// Returns the size of the parts in which an object of at most `most_bytes` goes up.
std::uint64_t part_bytes_for(std::uint64_t most_bytes);
inline constexpr std::uint64_t most_parts = 10'000;

// One bucket, for the length of an operation. Threads may share it. Keys are whole keys. A method
// repeats a request that fails for a passing reason, and otherwise throws ErrorKind::io.
class Bucket {
public:
  Bucket(aio::Context& context, std::string scheme, std::string name)
      : context_(context), scheme_(std::move(scheme)), name_(std::move(name)) {}
  virtual ~Bucket() = default;

  // Returns nothing only if the server has said that the object is missing.
  virtual std::optional<Head> head(const std::string& key, std::uint64_t most_bytes,
                                   Patience patience) = 0;
  // Fills `out` from the version `etag`. Returns false if that version is gone.
  virtual bool read(const std::string& key, const std::string& etag, std::uint64_t offset,
                    std::span<std::byte> out, Patience patience) = 0;
  // `prefix` is empty or ends in a slash. The names are relative to it, and in any order.
  virtual std::vector<Entry> list(const std::string& prefix, Listing listing,
                                  Patience patience) = 0;
  // Returns the new ETag, or nothing if the condition does not hold.
  virtual std::optional<std::string> put(const std::string& key, std::span<const std::byte> bytes,
                                         const Condition& condition, Patience patience) = 0;
  // Starts an object of any size, which appears when the writer finishes. While a multipart upload
  // is open, the driver may keep its ID in the object `note_key`.
  virtual std::shared_ptr<ObjectWriter> upload(const std::string& key, const std::string& note_key,
                                               WriteHints hints, Patience patience) = 0;
  // Aborts the upload that a note describes, so that it can never finish.
  virtual void abort_upload(const std::string& /*note*/, const std::string& /*key*/,
                            Patience /*patience*/) {}
  // Copies the version `original` of an object from a bucket of the same driver. Returns false if
  // that version is gone. This default passes the bytes through the process.
  virtual bool copy(Bucket& from, const std::string& from_key, const Head& original,
                    const std::string& key, const std::string& note_key, Patience patience);
  virtual void remove(const std::string& key, Patience patience) = 0; // the key may be missing

  [[nodiscard]] virtual bool copies_on_server() const { return false; }
  [[nodiscard]] virtual ServerHabits habits() const { return {}; }
  // Tells this bucket from one of the same name on another server.
  [[nodiscard]] virtual std::string identity() const { return url_of(""); }

  [[nodiscard]] aio::Context& context() const { return context_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::string url_of(std::string_view key) const;

  // For drivers. heed() throws if a request that is waiting should be given up.
  void heed(Patience patience) const;
  void count_transfer(std::uint64_t written_bytes, std::uint64_t read_bytes) const;
  // Returns the pause before the next attempt: from 50 ms up to 10 s, less a random share.
  static Clock::duration pause_after(unsigned attempts);
  [[noreturn]] void refuse_conditions(std::string_view key, std::string_view how) const;

private:
  aio::Context& context_;
  std::string scheme_;
  std::string name_;
  Settings settings_;
};

using Opener = std::unique_ptr<Bucket> (*)(aio::Context&, const std::string& scheme,
                                           const std::string& name);

} // namespace dscheckpoint::store::bucket
