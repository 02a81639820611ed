/* One replica with continuous batching, simulated step by step. serving_simulator.py drives it.
 *
 * Its step time does not follow the curve's formula. It is the longer of reading the weights and
 * of arithmetic in whole tiles, experts are read only when a token needs them, attention over a
 * prompt is quadratic, and a step that is too large for a CUDA graph falls off a cliff.
 */
#include <math.h>
#include <stdlib.h>

enum { MOST_RUNNING = 1024, MOST_WAITING = 1 << 14, TILE = 32, STEP_TOKENS = 4096 };
static const double SCRAPE_SECONDS = 15, DRAM_ROOF = 0.85;

typedef struct {
  double gaps, weights, expert_share, experts_chosen, token, prompt_scale, cached_token, attention_scale;
  double graph_tokens, cliff, drafts, acceptance, kv_tokens, batch_limit, request, clock;
} Costs;

typedef struct {
  double request_seconds, other_request_seconds, tokens, other_tokens, request_steps, steps;
  double prompt_tokens, finished, preemptions, first_tokens, first_token_seconds, dram_seconds;
  double scrapes, running, waiting, cached;
} Sums;

typedef struct { double arrived, prompt, output, ends_at; } Request;

typedef struct {
  double now, next_scrape, progress, cached, prefilled;
  int running, first, waiting;
  Request heap[MOST_RUNNING + 1], queue[MOST_WAITING];
} Server;

long server_bytes(void) { return sizeof(Server); }

static double gain(const Costs *c) {
  return (1 - pow(c->acceptance, c->drafts + 1)) / (1 - c->acceptance);
}

static double step_seconds(const Costs *c, int batch, double cached, double prompt, double done,
                           double *reading) {
  double decode = batch * (1 + c->drafts), tokens = decode + prompt, weights = c->weights;
  if (c->expert_share) weights *= 1 - c->expert_share * exp(-c->experts_chosen * tokens);
  double arithmetic = c->token * TILE * ceil((decode + prompt * c->prompt_scale) / TILE);
  double attention = c->cached_token * cached * c->attention_scale;
  double prompt_attention = c->token * c->prompt_scale * prompt * (done + prompt / 2) / 30000;
  *reading = weights + c->cached_token * cached;
  double kernels = (weights > arithmetic ? weights : arithmetic) + attention + prompt_attention;
  double host = c->gaps + c->request * batch + (tokens > c->graph_tokens ? c->cliff : 0);
  return (host + kernels) / c->clock;
}

static void push(Server *s, Request r) {
  int at = ++s->running;
  for (; at > 1 && s->heap[at / 2].ends_at > r.ends_at; at /= 2) s->heap[at] = s->heap[at / 2];
  s->heap[at] = r;
}

static void pop(Server *s) {
  Request last = s->heap[s->running--];
  int at = 1;
  for (int child; (child = 2 * at) <= s->running; at = child) {
    child += child < s->running && s->heap[child + 1].ends_at < s->heap[child].ends_at;
    if (s->heap[child].ends_at >= last.ends_at) break;
    s->heap[at] = s->heap[child];
  }
  s->heap[at] = last;
}

/* Runs until the given time. `requests` has `count` rows of arrival, prompt and output tokens.
 * With `users`, arrival times are ignored, and that many requests are kept in flight.
 * The sums named "other" are what the very same steps would have given with the `other` costs. */
void advance(Server *s, const Costs *c, const Costs *other, const double *requests, long count,
             long users, double until, Sums *sums) {
  double gained = gain(c), other_gained = other ? gain(other) : 0, reading, unused;
  long next = 0;
  while (s->now < until || (!users && next < count)) {
    for (; next < count && (users ? s->running + s->waiting < users : requests[3 * next] <= s->now);
         next++)
      if (s->waiting < MOST_WAITING - MOST_RUNNING)
        s->queue[(s->first + s->waiting++) % MOST_WAITING] =
            (Request){users ? s->now : requests[3 * next], requests[3 * next + 1], requests[3 * next + 2]};
    if (s->now >= until) break;
    while (s->cached > c->kv_tokens && s->running > 1) {
      Request r = s->heap[s->running--];
      double left = r.ends_at - s->progress, held = r.prompt + r.output - left;
      s->cached -= held;
      s->first = (s->first + MOST_WAITING - 1) % MOST_WAITING;
      s->queue[s->first] = (Request){-1, held, left};
      s->waiting++, s->prefilled = 0, sums->preemptions++;
    }
    int batch = s->running, admitted = 0;
    double prompt = 0, done = s->prefilled, cached = s->cached, reserved = s->cached;
    while (admitted < s->waiting && batch + admitted < c->batch_limit && prompt < STEP_TOKENS) {
      Request *r = &s->queue[(s->first + admitted) % MOST_WAITING];
      if ((reserved += r->prompt) > c->kv_tokens && batch + admitted) break;
      double part = fmin(r->prompt - s->prefilled, STEP_TOKENS - prompt);
      prompt += part;
      if ((s->prefilled += part) < r->prompt - 1e-6) break;
      s->prefilled = 0, admitted++;
    }
    double seconds = (next < count && !users ? fmin(requests[3 * next], until) : until) - s->now;
    int busy = batch || prompt;
    if (busy) {
      seconds = step_seconds(c, batch, cached, prompt, done, &reading);
      sums->steps++, sums->request_steps += batch, sums->prompt_tokens += prompt;
      sums->request_seconds += batch * seconds, sums->tokens += batch * gained;
      sums->dram_seconds += DRAM_ROOF * reading;
      if (other) {
        sums->other_request_seconds += batch * step_seconds(other, batch, cached, prompt, done, &unused);
        sums->other_tokens += batch * other_gained;
      }
    }
    s->now = busy ? s->now + seconds : fmax(s->now + seconds, nextafter(s->now, INFINITY));
    for (; s->next_scrape <= s->now; s->next_scrape += SCRAPE_SECONDS) {
      int begun = admitted + (s->prefilled > 0);
      sums->scrapes++, sums->running += batch + begun, sums->waiting += s->waiting - begun;
      sums->cached += busy ? cached + done + prompt : 0;
    }
    s->progress += gained, s->cached += batch * gained;
    while (s->running && s->heap[1].ends_at <= s->progress) {
      s->cached -= s->heap[1].prompt + s->heap[1].output + s->progress - s->heap[1].ends_at;
      pop(s), sums->finished++;
    }
    if (!s->running) s->cached = 0;
    for (; admitted; admitted--, s->waiting--, s->first = (s->first + 1) % MOST_WAITING) {
      Request r = s->queue[s->first];
      if (r.arrived >= 0) sums->first_tokens++, sums->first_token_seconds += s->now - r.arrived;
      r.ends_at = s->progress + r.output, s->cached += r.prompt;
      push(s, r);
    }
  }
}
