/* lfc's C API: trains with a compiled artifact, a step at a time. See docs/embedding.md.
 *
 * Functions are only ever added. A trainer serves one thread at a time. Strings are UTF-8, and one
 * that a trainer returns lasts until that is closed. */

#ifndef LFC_H
#define LFC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming) */

typedef struct lfc_trainer lfc_trainer;

/* As the programs' exit statuses. After LFC_BAD_INPUT the trainer is as it was. */
typedef enum lfc_status { LFC_OK = 0, LFC_FAILED = 1, LFC_BAD_INPUT = 2 } lfc_status;

/* Such as "0.1.0". */
const char *lfc_version(void);

/* Why this thread's last call that failed did so. It lasts until the next fails. */
const char *lfc_last_error(void);

/* Reads and verifies an artifact, whose recipe gives the options' defaults. */
lfc_status lfc_load(const char *artifact, lfc_trainer **trainer);

/* Frees all that the trainer has, without saving. It takes NULL. */
void lfc_close(lfc_trainer *trainer);

/* Sets a run-time key of the recipe to a value in YAML, before the run starts. */
lfc_status lfc_set_option(lfc_trainer *trainer, const char *key, const char *value);

/* Opens the device, and loads the weights or resumes from `output`. The calls from lfc_feed on do
 * so themselves if need be. */
lfc_status lfc_start(lfc_trainer *trainer);

/* The most sequences that a step takes, and the tokens in each. */
lfc_status lfc_batch_shape(const lfc_trainer *trainer, size_t *sequences, size_t *length);

/* Copies the batch for the steps to come. Both arrays are [sequences, length], and targets[r][i] is
 * what should follow tokens[r][i]. A negative target does not count. */
lfc_status lfc_feed(lfc_trainer *trainer, const int32_t *tokens, const int32_t *targets,
                    size_t sequences);

/* A step that is not finite changes no weight, and is no failure: its metric `skipped` is 1. */
lfc_status lfc_step(lfc_trainer *trainer);

/* The last step's value for a key of metrics.jsonl. Before a step there are just `step` and
 * `total_tokens`. */
lfc_status lfc_get_metric(lfc_trainer *trainer, const char *name, double *value);

/* Lists the keys that have a value: `name` becomes NULL past the last. */
lfc_status lfc_metric_name(lfc_trainer *trainer, size_t index, const char **name);

/* Lists a checkpoint's tensors likewise: the weights, and then the optimizer's state. */
lfc_status lfc_tensor_name(lfc_trainer *trainer, size_t index, const char **name);

/* The sizes last as a string does. */
lfc_status lfc_tensor_shape(lfc_trainer *trainer, const char *name, const int64_t **sizes,
                            size_t *rank);

/* Copies a tensor in row-major order. `count` must be that of its elements. */
lfc_status lfc_read_tensor(lfc_trainer *trainer, const char *name, float *values, size_t count);

/* Writes a checkpoint in `output`, and gives its path unless `path` is NULL. */
lfc_status lfc_save(lfc_trainer *trainer, const char **path);

/* NOLINTEND(readability-identifier-naming) */

#ifdef __cplusplus
}
#endif

#endif
