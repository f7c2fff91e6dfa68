/* Teaches a fresh model to count, and saves it:
 *
 *   lfc compile examples/demo.yaml -o demo.lfc
 *   count demo.lfc runs/count */

#include <lfc.h>
#include <stdio.h>
#include <stdlib.h>

static void check(lfc_status status) {
  if (status == LFC_OK)
    return;
  fprintf(stderr, "count: %s\n", lfc_last_error());
  exit((int)status);
}

int main(int argc, char **argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: count ARTIFACT OUTPUT\n");
    return 2;
  }
  lfc_trainer *trainer = NULL;
  check(lfc_load(argv[1], &trainer));
  check(lfc_set_option(trainer, "init", "random"));
  check(lfc_set_option(trainer, "steps", "30"));
  check(lfc_set_option(trainer, "optimizer", "{lr: 0.01, eps: 1e-8, warmup_steps: 3}"));
  check(lfc_set_option(trainer, "output", argv[2]));

  size_t sequences = 0, length = 0;
  check(lfc_batch_shape(trainer, &sequences, &length));
  int32_t *tokens = malloc((sequences * length + 1) * sizeof *tokens);
  double step = 0, loss = 0;
  check(lfc_get_metric(trainer, "step", &step)); /* above 0 where the run resumes */
  for (; step < 30; ++step) {
    for (size_t at = 0; at <= sequences * length; ++at)
      tokens[at] = (int32_t)(((size_t)step + at) % 50);
    check(lfc_feed(trainer, tokens, tokens + 1, sequences));
    check(lfc_step(trainer));
    check(lfc_get_metric(trainer, "loss", &loss));
    printf("loss %.4f\n", loss);
  }

  const char *path = NULL;
  check(lfc_save(trainer, &path));
  printf("saved %s\n", path);
  free(tokens);
  lfc_close(trainer);
  return 0;
}
