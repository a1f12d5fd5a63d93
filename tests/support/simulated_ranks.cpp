#include "support/simulated_ranks.hpp"

#include "aio/side_by_side.hpp"
#include "store/note_board.hpp"

#include <algorithm>
#include <atomic>

namespace dscheckpoint::testing {
namespace {

using SimulationClock = std::chrono::steady_clock;

// The first word of a log's entry, or the end of a note's key: "answer1", "part", "alive".
std::string first_word(const std::string& entry) { return entry.substr(0, entry.find(' ')); }
std::string last_word(const std::string& key) { return key.substr(key.find_last_of("./") + 1); }

class SharedKeys {
public:
  void put(const std::string& key, const std::string& value, bool appends) {
    const std::lock_guard lock(mutex_);
    appends ? values_[key] += value : values_[key] = value;
  }
  std::optional<std::string> get(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found = values_.find(key);
    return found == values_.end() ? std::nullopt : std::optional(found->second);
  }
  void remove(const std::string& key) {
    const std::lock_guard lock(mutex_);
    values_.erase(key);
  }

  std::atomic<std::uint64_t> note_bytes{0};

private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

// The store as another rank sees it in the round whose reports are called `word`.
class FollowersView final : public KeyValueStore {
public:
  FollowersView(std::shared_ptr<SharedKeys> keys, std::string word)
      : keys_(std::move(keys)), word_(std::move(word)) {}

  void set(const std::string& key, const std::string& value) override {
    if (last_word(key) != word_) return;
    keys_->note_bytes += value.size();
    keys_->put(key, value, false);
  }
  void append(const std::string& key, const std::string& value) override {
    if (last_word(key) == "alive") return void(alive_ = alive_.value_or(value));
    const std::string word = first_word(value);
    if (word != word_ && (word != "entered" || word_ != "answer1")) return;
    keys_->note_bytes += value.size();
    keys_->put(key, value, true);
    if (word != word_) return;
    has_reported = true;
    throw std::runtime_error("this rank's turn is over");
  }
  std::optional<std::string> get(const std::string& key) override {
    return last_word(key) == "alive" ? alive_ : keys_->get(key);
  }
  void remove(const std::string& /*key*/) override {}

  std::atomic<bool> has_reported{false};

private:
  std::shared_ptr<SharedKeys> keys_;
  std::string word_;
  std::optional<std::string> alive_;
};

// The store as rank 0 sees it. `play` gets the word of each entry that rank 0 adds to the news, at
// its next look into the store, along with that log's key.
class LeadersView final : public KeyValueStore {
public:
  using Play = std::function<void(const std::string& word, const std::string& news_key)>;
  LeadersView(std::shared_ptr<SharedKeys> keys, Play play)
      : keys_(std::move(keys)), play_(std::move(play)) {}

  void set(const std::string& key, const std::string& value) override {
    keys_->put(key, value, false);
  }
  void append(const std::string& key, const std::string& value) override {
    keys_->put(key, value, true);
    if (last_word(key) == "news") unplayed_ = {first_word(value), key};
  }
  std::optional<std::string> get(const std::string& key) override {
    if (const auto entry = std::exchange(unplayed_, std::nullopt))
      play_(entry->first, entry->second);
    return keys_->get(key);
  }
  void remove(const std::string& key) override { keys_->remove(key); }

private:
  std::shared_ptr<SharedKeys> keys_;
  Play play_;
  std::optional<std::pair<std::string, std::string>> unplayed_;
};

// The ranks but 0, in groups whose members do not wait for each other.
std::vector<std::vector<std::uint32_t>> levels_of(std::uint32_t size) {
  std::vector<std::size_t> heights(size);
  std::vector<std::vector<std::uint32_t>> levels;
  for (std::uint32_t rank = size - 1; rank > 0; --rank) {
    levels.resize(std::max(levels.size(), heights[rank] + 1));
    levels[heights[rank]].push_back(rank);
    std::size_t& parent = heights[store::Call{rank, size}.parent()];
    parent = std::max(parent, heights[rank] + 1);
  }
  return levels;
}

} // namespace

SimulatedSave simulate_save(std::uint32_t size,
                            const std::function<Contents(std::uint32_t)>& contents_of,
                            const std::filesystem::path& path, const SaveOptions& options) {
  const auto keys = std::make_shared<SharedKeys>();
  const auto as_rank = [&](std::uint32_t rank, std::shared_ptr<KeyValueStore> view) {
    SaveOptions own = options;
    own.group = std::make_shared<Group>(rank, size, "simulation", std::chrono::hours(24));
    own.group->set_store(std::move(view));
    return own;
  };
  const auto take_turn = [&](std::uint32_t rank, const std::string& word) {
    const auto view = std::make_shared<FollowersView>(keys, word);
    try {
      save(contents_of(rank), path, as_rank(rank, view));
    } catch (const Error&) {
      if (!view->has_reported) throw;
    }
  };
  SimulatedSave found;
  SimulationClock::duration held{};
  const auto play = [&](const std::string& word, const std::string& news_key) {
    const SimulationClock::time_point start = SimulationClock::now();
    if (word == "verdict") {
      const std::string log = news_key.substr(0, news_key.rfind('/')) + "/ranks";
      for (std::uint32_t rank = 1; rank < size; ++rank) {
        keys->put(log, "left " + std::to_string(rank) + " 0\n", true);
      }
    } else {
      ++found.rounds;
      const std::string report = word == "call" ? "part" : "answer" + word.substr(3);
      for (const std::vector<std::uint32_t>& level : levels_of(size)) {
        aio::side_by_side(
            level.size(), [&](std::size_t i) { take_turn(level[i], report); }, 1);
      }
    }
    held += SimulationClock::now() - start;
  };
  const Contents contents = contents_of(0);
  const SimulationClock::time_point start = SimulationClock::now();
  found.result = save(contents, path, as_rank(0, std::make_shared<LeadersView>(keys, play)));
  found.leader_seconds =
      std::chrono::duration<double>(SimulationClock::now() - start - held).count();
  found.note_bytes = keys->note_bytes;
  return found;
}

} // namespace dscheckpoint::testing
